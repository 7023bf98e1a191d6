"""Conversions between float16 and float32."""

from llvmlite import ir

from armlet.backends.neon.vector.values import F16, F32, U16, U32, Value, builder, llvm_type, select, target


def _half_type(lanes: int) -> ir.Type:
    return ir.VectorType(ir.HalfType(), lanes) if lanes else ir.HalfType()


def from_half(x: Value) -> Value:
    if target().family != "portable":
        return Value(
            builder().fpext(builder().bitcast(x.ir, _half_type(x.lanes)), llvm_type(F32, x.lanes)), F32, x.lanes
        )
    # LLVM would call a compiler support library, which the process may not have.
    bits = x.bits_as(U16).to(U32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.bits_as(F32) * 2.0**112).bits_as(U32)
    return (select(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite) | (bits & 0x8000) << 16).bits_as(F32)


def to_half(x: Value) -> Value:
    if target().family != "portable":
        return Value(
            builder().bitcast(builder().fptrunc(x.ir, _half_type(x.lanes)), llvm_type(F16, x.lanes)), F16, x.lanes
        )
    bits = x.bits_as(U32)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    subnormal = (magnitude.bits_as(F32) + 0.5).bits_as(U32) - 0x3F000000  # the addition rounds to steps of 2**-24
    half = select(magnitude < 113 << 23, subnormal, normal)
    half = select(magnitude > 0x7F800000, 0x7E00, select(magnitude >= 143 << 23, 0x7C00, half))
    return (half | bits >> 16 & 0x8000).to(U16).bits_as(F16)
