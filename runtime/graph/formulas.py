"""Working out sizes for one call: quickly, from a list of instructions, or wherever they lie in some plain data."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from armlet.graph import polynomials as poly
from armlet.graph.layers import Layer, Tensor
from armlet.graph.polynomials import Polynomial
from armlet.graph.sizes import ROW, Guard, Size, any_symbols, is_symbolic, same, symbols_of, whole
from armlet.graph.tensor import TensorInfo

ADD, MULTIPLY, CONSTANT = "+", "*", "constant"


class Listing:
    """Straight-line code, in which no result is computed twice. Instruction i sets register i.

    An instruction is (SYMBOL, number), (CONSTANT, value), or an operation with two earlier registers.
    """

    def __init__(self) -> None:
        self.registers: dict[tuple[Any, ...], int] = {}
        self._known: dict[Polynomial, int] = {}

    def emit(self, *instruction: Any) -> int:
        return self.registers.setdefault(instruction, len(self.registers))

    def register(self, value: Any) -> int:
        return self._polynomial(value.terms if isinstance(value, Size) else poly.constant(int(value)))

    def _polynomial(self, terms: Polynomial) -> int:
        if terms not in self._known:
            total = None
            for monomial, coefficient in reversed(terms):  # the constant comes last, so that the rest can be shared
                factors = [
                    self.emit(*atom) if atom[0] == poly.SYMBOL else self.emit(atom[0], *map(self._polynomial, atom[1:]))
                    for atom in monomial
                ]
                product, *others = factors + [self.emit(CONSTANT, coefficient)] * (coefficient != 1 or not factors)
                for other in others:
                    product = self.emit(MULTIPLY, product, other)
                total = product if total is None else self.emit(ADD, total, product)
            self._known[terms] = self.emit(CONSTANT, 0) if total is None else total
        return self._known[terms]


_PYTHON = {
    poly.SYMBOL: "values[{:d}]",
    CONSTANT: "{:d}",
    ADD: "r{0:d} + r{1:d}",
    MULTIPLY: "r{0:d} * r{1:d}",
    poly.DIVIDE: "r{0:d} // r{1:d} if r{1:d} else 0",  # a guard on the divisor refuses such a call
    poly.MIN: "r{0:d} if r{0:d} < r{1:d} else r{1:d}",
    poly.MAX: "r{0:d} if r{0:d} > r{1:d} else r{1:d}",
}


def _function(listing: Listing, result: str) -> Callable[[Sequence[int]], Any]:
    """Only integers go into the text."""
    lines = [f"r{i} = {_PYTHON[kind].format(*operands)}" for (kind, *operands), i in listing.registers.items()]
    namespace: dict[str, Any] = {}
    exec("\n ".join(["def function(values):", *lines, f"return {result}"]), {"inf": float("inf")}, namespace)
    return namespace["function"]


def evaluator(sizes: Any) -> Callable[[Sequence[int]], Any]:
    """A function from the symbols' values to those of a size, or of nested tuples of sizes."""
    if not any(sizes_in(sizes)):
        return lambda values: sizes
    listing = Listing()

    def text(value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"({''.join(f'{text(item)},' for item in value)})"
        return f"r{listing.register(value)}" if isinstance(value, Size) else f"{value:d}"

    return _function(listing, text(sizes))


def checker(guards: Iterable[Guard]) -> Callable[[Sequence[int]], bool]:
    """A function that tells whether the symbols' values pass every guard."""
    listing, conditions = Listing(), []
    for terms, low, high, excluded in guards:
        name = f"r{listing.register(Size(terms))}"
        conditions += [f"{low + 0} <= {name} <= {high + 0}", *(f"{name} != {value:d}" for value in excluded)]
    return _function(listing, " and ".join(conditions)) if conditions else lambda values: True


class Table(NamedTuple):
    """Integers [rows, columns], each column a formula in the symbol `ROW`."""

    rows: int
    columns: tuple[int, ...]

    @classmethod
    def of(cls, extents: Sequence[int], formula: Callable[..., Sequence[int]]) -> "Table":
        """A row for each position in a grid, with what `formula` gives for its coordinates."""
        with any_symbols():
            rows, left, coordinates = math.prod(extents), Size(poly.of_atom((poly.SYMBOL, ROW))), []
            outermost = next((axis for axis, n in enumerate(extents) if is_symbolic(n) or n > 1), len(extents))
            for axis in reversed(range(len(extents))):
                if axis <= outermost or same(rows, 0):
                    coordinates.append(left if axis == outermost else 0)
                else:
                    coordinates.append(left % extents[axis])
                    left //= extents[axis]
            return cls(rows, tuple(map(whole, formula(*reversed(coordinates)))))

    @property
    def is_constant(self) -> bool:
        return not is_symbolic(self.rows) and all(symbols_of(column) <= {ROW} for column in self.columns)

    def array(self) -> np.ndarray:
        """It pins any sizes that the table depends on."""
        values: dict[int, Any] = {ROW: np.arange(self.rows, dtype=np.int64)}
        for symbol in {symbol for column in self.columns for symbol in symbols_of(column)} - {ROW}:
            values[symbol] = int(Size(poly.of_atom((poly.SYMBOL, symbol))))
        result = np.empty((self.rows, len(self.columns)), np.int64)
        for i, column in enumerate(self.columns):
            result[:, i] = poly.evaluate(column.terms, values, _ON_ARRAYS) if isinstance(column, Size) else column
        return result


_ON_ARRAYS = {poly.DIVIDE: np.floor_divide, poly.MIN: np.minimum, poly.MAX: np.maximum}


def sizes_in(data: Any) -> Iterator[Polynomial]:
    """The symbolic sizes in tuples, tensor infos and descriptors, but not in the graphs that those hold."""
    if isinstance(data, Size):
        yield data.terms
    elif isinstance(data, TensorInfo | tuple | list):
        for item in data.shape if isinstance(data, TensorInfo) else data:
            if type(item) is not int:
                yield from sizes_in(item)
    elif _is_record(data):
        yield from sizes_in([getattr(data, field.name) for field in dataclasses.fields(data)])


def bound(data: Any, values: Sequence[int]) -> Any:
    """The same data with an int in place of each size that `sizes_in` finds."""
    if isinstance(data, Size):
        return poly.evaluate(data.terms, values)
    if not any(sizes_in(data)):
        return data
    if isinstance(data, TensorInfo):
        return data.replace(shape=bound(data.shape, values))
    if isinstance(data, tuple | list):
        return getattr(type(data), "_make", type(data))(bound(item, values) for item in data)
    return type(data)(**{field.name: bound(getattr(data, field.name), values) for field in dataclasses.fields(data)})


def _is_record(data: Any) -> bool:
    return getattr(getattr(data, "__dataclass_params__", None), "frozen", False)


def bound_layer(layer: Layer, values: Sequence[int]) -> Layer:
    """A layer as it is in one call."""
    sides = layer.inputs, layer.outputs
    inputs, outputs = ([Tensor(bound(x.info, values)) if x.info.is_symbolic else x for x in side] for side in sides)
    new = Layer(bound(layer.op, values), tuple(inputs), tuple(outputs), layer.name)
    return layer if new.op is layer.op and (new.inputs, new.outputs) == sides else new
