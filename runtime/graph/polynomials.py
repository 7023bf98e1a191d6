"""The normal form of a size: a sum of products of atoms, with integer coefficients, as sorted nested tuples.

An atom is a symbol, or the floor division, minimum or maximum of two polynomials.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

Atom = tuple[Any, ...]
"""(SYMBOL, number), or (kind, polynomial, polynomial)."""
Monomial = tuple[Atom, ...]
Polynomial = tuple[tuple[Monomial, int], ...]
"""The constant term, if there is one, comes first."""

SYMBOL, DIVIDE, MIN, MAX = "#", "//", "min", "max"
FUNCTIONS: dict[str, Callable[[int, int], int]] = {DIVIDE: operator.floordiv, MIN: min, MAX: max}


def _normal(terms: Mapping[Monomial, int]) -> Polynomial:
    return tuple(sorted([term for term in terms.items() if term[1]]))


def constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


def of_atom(atom: Atom) -> Polynomial:
    return (((atom,), 1),)


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """a + factor * b"""
    terms = dict(a)
    for monomial, coefficient in b:
        terms[monomial] = terms.get(monomial, 0) + factor * coefficient
    return _normal(terms)


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    terms: dict[Monomial, int] = {}
    for first, left in a:
        for second, right in b:
            monomial = tuple(sorted(first + second))
            terms[monomial] = terms.get(monomial, 0) + left * right
    return _normal(terms)


def primitive(terms: Polynomial) -> tuple[Polynomial, int, int]:
    """(base, factor, offset) of `base * factor + offset`, with one base for all that differ only in those two."""
    offset, rest = (terms[0][1], terms[1:]) if terms and not terms[0][0] else (0, terms)
    if not rest:
        return (), 1, offset
    factor = math.gcd(*[coefficient for _, coefficient in rest]) * (1 if rest[0][1] > 0 else -1)
    return rest if factor == 1 else tuple([(m, coefficient // factor) for m, coefficient in rest]), factor, offset


def divide(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Atom | None]:
    """The floor of a / b, as a polynomial and an atom for what does not divide."""
    if b[-1][0]:
        exact = _exact_quotient(a, b)
        return ((), (DIVIDE, a, b)) if exact is None else (exact, None)
    divisor = b[0][1]
    if divisor < 0:
        return divide(add((), a, -1), constant(-divisor))
    whole = _normal({m: c // divisor for m, c in a if not m or c % divisor == 0})
    base, factor, offset = primitive(add(a, whole, -divisor))
    if not base:
        return whole, None
    common = math.gcd(factor, divisor)
    factor, offset, divisor = factor // common, offset // common, divisor // common
    (inner, *others), _ = base[0]
    if (len(base), factor) == (1, 1) and not others and inner[0] == DIVIDE and not inner[2][-1][0]:
        first = inner[2][0][1]  # two divisions in a row are one
        more, atom = divide(add(inner[1], constant(offset * first)), constant(first * divisor))
        return add(whole, more), atom
    return whole, (DIVIDE, add(constant(offset), base, factor), constant(divisor))


def _exact_quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """Long division, by the leading terms."""

    def leading(terms: Polynomial) -> tuple[Monomial, int]:
        return max(terms, key=lambda term: (len(term[0]), term[0]))

    (divisor, scale), quotient = leading(b), constant(0)
    while a:
        monomial, coefficient = leading(a)
        atoms = list(monomial)
        for atom in divisor:
            if atom not in atoms:
                return None
            atoms.remove(atom)
        if coefficient % scale:
            return None
        term = ((tuple(atoms), coefficient // scale),)
        quotient, a = add(quotient, term), add(a, multiply(term, b), -1)
    return quotient


@functools.lru_cache(1024)
def symbols(terms: Polynomial) -> frozenset[int]:
    atoms = [atom for monomial, _ in terms for atom in monomial]
    return frozenset().union(*({a[1]} if a[0] == SYMBOL else symbols(a[1]) | symbols(a[2]) for a in atoms))


def evaluate(terms: Polynomial, values: Any, functions: Mapping[str, Any] = FUNCTIONS) -> Any:
    total = 0
    for monomial, product in terms:
        for kind, *parts in monomial:
            operands = () if kind == SYMBOL else [evaluate(part, values, functions) for part in parts]
            product = product * (functions[kind](*operands) if operands else values[parts[0]])
        total = total + product
    return total


def times(a: float, b: float) -> float:
    """Zero times no bound is zero."""
    return a * b if a and b else 0


def bounds(terms: Polynomial, of: Callable[[Atom], tuple[float, float]]) -> tuple[float, float]:
    """The least and the most that a polynomial can be, given those of its atoms."""
    least: float = 0
    most: float = 0
    for monomial, coefficient in terms:
        ends: tuple[float, float] = coefficient, coefficient
        for atom in monomial:
            corners = [times(a, b) for a in of(atom) for b in ends]
            ends = min(corners), max(corners)
        least, most = least + ends[0], most + ends[1]
    return least, most


def atom_bounds(atom: Atom, of: Callable[[Polynomial], tuple[float, float]]) -> tuple[float, float]:
    kind, a, b = atom[0], of(atom[1]), of(atom[2])
    if kind != DIVIDE:
        extreme = min if kind == MIN else max
        return extreme(a[0], b[0]), extreme(a[1], b[1])
    if b[0] <= 0:
        return -math.inf, math.inf
    corners = [x if math.isinf(x) else -(x < 0) if math.isinf(y) else x // y for x in a for y in b]
    return min(corners), max(corners)


def text(terms: Polynomial) -> str:
    def factor(atom: Atom) -> str:
        if atom[0] == SYMBOL:
            return f"n{atom[1]}"
        a, b = text(atom[1]), text(atom[2])
        return f"(({a})//({b}))" if atom[0] == DIVIDE else f"{atom[0]}({a},{b})"

    products = ["*".join([str(c)] * (c != 1 or not m) + [factor(atom) for atom in m]) for m, c in reversed(terms)]
    return "+".join(products).replace("+-", "-") or "0"
