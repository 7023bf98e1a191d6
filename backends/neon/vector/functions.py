"""The elementwise functions, as `armlet.backends.ref.elementwise` defines them.

The polynomials are least-squares fits on Chebyshev nodes, good to about one unit in the last place of a float32.
"""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from armlet.backends.neon.vector.flow import Register, when
from armlet.backends.neon.vector.folds import first_lane
from armlet.backends.neon.vector.quantized import ROUNDER, without_nan
from armlet.backends.neon.vector.values import (
    F32,
    F64,
    I32,
    I64,
    Value,
    at_least,
    at_most,
    by_register,
    call,
    constant,
    fma,
    intrinsic,
    maximum,
    minimum,
    select,
    target,
)

_EXP = (1.0, 0.500000001, 0.16666577, 0.0416664649, 0.00836318012, 0.00139336504)  # (e**r - 1) / r, |r| <= ln(2) / 2
_ERF = (1.12837917, -0.376126092, 0.112828347, -0.0267579443, 0.00471950535)  # erf(x) / x in x * x, |x| < 0.5
_LOG_ERFC = (  # log(erfc(x)) / x, x in [0, 4]
    *(-1.12838351, -0.636545425, -0.103190822, 0.0202200053),
    *(-0.0012986399, -0.000553286575, 0.000159430981, -1.33988607e-05),
)
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first has few enough bits to multiply exactly
_PI_HIGH, _PI_LOW = float.fromhex("0x1.921fb544p+1"), 1.2154201013012384e-10  # likewise, in float64, by up to 2**20
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))  # sin(r) / r in r * r, |r| <= pi / 2


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def absolute(x: Value) -> Value:
    return intrinsic("fabs", x) if x.dtype.kind == "f" else select(x < 0, -x, x)


def _scale_avx512(x: Value, exponent: Value) -> Value:
    rest = (x.ir, constant(-1, "int16").ir, constant(4, I32).ir)  # every lane, and the current rounding mode
    return x.like(call("llvm.x86.avx512.mask.scalef.ps.512", x.ir.type, x.ir, exponent.ir, *rest))


def exp(x: Value, in_range: bool = False) -> Value:
    """`in_range` promises that x is NaN or within [-87, 87], where the result is a normal number."""
    if not in_range:
        x = at_most(at_least(x, -104.0), 89.0)
    shifted = fma(x, math.log2(math.e), ROUNDER)
    whole = shifted - ROUNDER
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    fraction = fma(polynomial(rest, _EXP), rest, 1.0)
    if target().masks and x.lanes:
        return by_register(_scale_avx512, fraction, whole)
    exponent = shifted.bits_as(I32) - int(np.float32(ROUNDER).view(I32))
    # Two factors reach the subnormals and infinity, which one power of two cannot.
    for part in [exponent] if in_range else [exponent >> 1, exponent - (exponent >> 1)]:
        fraction = fraction * (part + 127 << 23).bits_as(F32)
    return fraction


def decay(x: Value) -> Value:
    """exp(x) where x is not positive. Results below 2**-100 are zero, since products with subnormals are slow."""
    return select(x < -69.0, 0, exp(x, in_range=True))


def log(x: Value) -> Value:
    if x.dtype != F32:
        return intrinsic("log", x)
    tiny = x < 2.0**-126
    bits = select(tiny, x * 2.0**23, x).bits_as(I32)
    exponent = bits - int(np.float32(math.sqrt(0.5)).view(I32)) >> 23
    mantissa = (bits - (exponent << 23)).bits_as(F32)  # within a factor of sqrt(2) of 1
    ratio = (mantissa - 1) / (mantissa + 1)
    whole = select(tiny, exponent - 23, exponent).to(F32)
    series = ratio * polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    result = fma(whole, _LN2_HIGH, fma(whole, _LN2_LOW, series))
    return select(x > 0, select(x < math.inf, result, x), select(x.equals(0), constant(-math.inf, F32), math.nan))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    """g / (g + 2), where g = e**(2|x|) - 1 is put together from parts that keep its digits when it is small."""
    size = at_most(absolute(x), 10.0)
    shifted = fma(size, 2 * math.log2(math.e), ROUNDER + 127)  # its low bits are the exponent of a power of two
    half_rest = fma(shifted - (ROUNDER + 127), -math.log(2) / 2, size)
    power = (shifted.bits_as(I32) << 23).bits_as(F32)
    growth = fma(half_rest * polynomial(half_rest, [c * 2 ** (n + 1) for n, c in enumerate(_EXP)]), power, power - 1)
    return intrinsic("copysign", growth / (growth + 2), x)


def _erfc(size: Value) -> Value:
    """Of a number that is not negative."""
    clamped = at_most(size, 4.0)
    return select(size > 4.0, 0, exp(clamped * polynomial(clamped, _LOG_ERFC), in_range=True))


def erf(x: Value) -> Value:
    size = absolute(x)
    return select(size < 0.5, x * polynomial(x * x, _ERF), intrinsic("copysign", 1 - _erfc(size), x))


def gelu(x: Value) -> Value:
    tail = _erfc(absolute(x) * math.sqrt(0.5)) * 0.5
    return x * select(x > 0, 1 - tail, tail)


def _exp_minus_one(x: Value) -> Value:
    return select(absolute(x) < math.log(2) / 2, x * polynomial(x, _EXP), exp(x) - 1)


def softplus(x: Value) -> Value:
    small = exp(-absolute(x))
    rounded = small + 1
    return at_least(x, 0) + (log(rounded) - (rounded - 1 - small) / rounded)  # the last term undoes the rounding


def _wave(name: str, x: Value) -> Value:
    """sin or cos, from the distance to its nearest zero. Only float64 keeps that distance's digits."""
    if x.dtype != F32 or not x.lanes:
        return intrinsic(name, x)
    wide, rounder = x.to(F64), 1.5 * 2**52
    shifted = (wide * (1 / math.pi) + 0.5 if name == "cos" else wide * (1 / math.pi)) + rounder
    half_turns = shifted - rounder - 0.5 if name == "cos" else shifted - rounder
    rest = fma(half_turns, -_PI_LOW, fma(half_turns, -_PI_HIGH, wide))
    falling = shifted.bits_as(I64) << 63
    result = Register(((rest * polynomial(rest * rest, _SIN)).bits_as(I64) ^ falling).bits_as(F64).to(F32))
    far = absolute(x) > 2.0**21
    for _ in when(first_lane(far) < x.lanes):
        result.set(select(far, intrinsic(name, x), result.get()))
    return result.get()


def clip(x: Value, low: float, high: float) -> Value:
    lowest, highest = (-math.inf, math.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    x = at_least(x, min(low, highest)) if low > lowest else x
    return at_most(x, max(high, lowest)) if high < highest else x


def _safe_divisor(a: Value, b: Value) -> Value:
    """One in place of the divisors that would trap: zero, and -1 under the most negative number."""
    traps = b.equals(0) | (a.equals(np.iinfo(a.dtype).min) & b.equals(-1)) if a.dtype.kind == "i" else b.equals(0)
    return select(traps, 1, b)


def divide(a: Value, b: Value) -> Value:
    return a / b if a.dtype.kind == "f" else select(b.equals(0), 0, a / _safe_divisor(a, b))


def fmod(a: Value, b: Value) -> Value:
    return a % (b if a.dtype.kind == "f" else _safe_divisor(a, b))


def _rounds_the_other_way(a: Value, b: Value) -> Value:
    remainder = fmod(a, b)
    return remainder.differs(0) & ((remainder < 0) ^ (b < 0))


def floor_divide(a: Value, b: Value) -> Value:
    return intrinsic("floor", a / b) if a.dtype.kind == "f" else divide(a, b) - _rounds_the_other_way(a, b).to(a.dtype)


def mod(a: Value, b: Value) -> Value:
    return select(_rounds_the_other_way(a, b), fmod(a, b) + b, fmod(a, b))


def _shift(a: Value, b: Value, left: bool) -> Value:
    """Shifting by the type's width or more leaves only the sign."""
    bits = 8 * a.dtype.itemsize
    within = b.bits_as(f"u{a.dtype.itemsize}") < bits
    if not left and a.dtype.kind == "i":
        return a >> select(within, b, bits - 1)
    return select(within, a << (b & bits - 1) if left else a >> (b & bits - 1), 0)


def cast(x: Value, dtype: np.dtype) -> Value:
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.to(dtype)
    limits = np.iinfo(dtype)
    x = at_least(without_nan(x), float(limits.min))
    fits = x < float(limits.max + 1)
    return select(fits, select(fits, x, 0).to(dtype), limits.max)


def _on_floats(name: str) -> Callable[..., Value]:
    """Where no instruction does it, LLVM calls the C library for each lane."""
    return lambda *operands: intrinsic(name, *operands) if operands[0].dtype.kind == "f" else operands[0]


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _on_floats(name) for name in ("sqrt", "ceil", "floor", "tan", "sinh", "cosh", "pow")},
    **{name: _on_floats(name) for name in ("asin", "acos", "atan", "atan2")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    **{function.__name__: function for function in (exp, log, sigmoid, tanh, erf, gelu, softplus, clip, mod, fmod)},
    "sin": lambda x: _wave("sin", x),
    "cos": lambda x: _wave("cos", x),
    "round": _on_floats("roundeven"),
    "abs": absolute,
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "relu": lambda x: at_least(x, 0),
    "leaky_relu": lambda x, slope: select(x < 0, x * slope, x),
    "prelu": lambda x, slope: select(x < 0, x * slope, x),
    "elu": lambda x, scale: select(x < 0, _exp_minus_one(x) * scale, x),
    "hard_sigmoid": lambda x, a, b: clip(x * a + b, 0, 1),
    "hard_swish": lambda x: x * clip(fma(x, 1 / 6, 0.5), 0, 1),
    "gelu_tanh": lambda x: x * sigmoid(x * fma(x * x, 0.044715 * math.sqrt(8 / math.pi), math.sqrt(8 / math.pi))),
    "isnan": lambda x: x.differs(x),
    "isinf": lambda x: absolute(x).equals(math.inf),
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "shift_left": lambda a, b: _shift(a, b, left=True),
    "shift_right": lambda a, b: _shift(a, b, left=False),
    "div": divide,
    "floor_div": floor_divide,
    "squared_difference": lambda a, b: (a - b) * (a - b),
    "maximum": maximum,
    "minimum": minimum,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "where": select,
}
