"""Loops and branches inside a staged function."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from armlet.backends.neon.vector.folds import COMBINE, fold_lanes, identity
from armlet.backends.neon.vector.values import Number, Value, as_value, builder, counted, minimum, power_of_two, target


class Registers:
    """Values that a loop or a branch changes."""

    def __init__(self, initial: Sequence[Value], from_entry: bool = False) -> None:
        self._kinds = list(initial)
        with builder().goto_entry_block():
            self._cells = [builder().alloca(x.ir.type) for x in initial]
        with builder().goto_entry_block() if from_entry else nullcontext():
            self.set(initial)

    def get(self) -> list[Value]:
        return [kind.like(builder().load(cell)) for kind, cell in zip(self._kinds, self._cells, strict=True)]

    def set(self, values: Sequence[Value]) -> None:
        for value, cell in zip(values, self._cells, strict=True):
            builder().store(value.ir, cell)


class Register:
    """One such value."""

    def __init__(self, initial: Value, from_entry: bool = False) -> None:
        self._registers = Registers([initial], from_entry)

    def get(self) -> Value:
        return self._registers.get()[0]

    def set(self, value: Value) -> None:
        self._registers.set([value])


class Fold:
    """Combines vectors of any widths, from inside any loops, by one of `COMBINE`. It starts afresh after `take`."""

    def __init__(self, function: str) -> None:
        self._function = function
        self._totals: dict[int, Register] = {}

    def add(self, x: Value, count: Number) -> None:
        function = self._function
        if x.lanes not in self._totals:
            self._totals[x.lanes] = Register(identity(function, x.dtype, x.lanes), from_entry=True)
        total = self._totals[x.lanes]
        total.set(COMBINE[function](total.get(), counted(x, count, identity(function, x.dtype))))

    def take(self, dtype: np.dtype) -> Value:
        parts = []
        for lanes, total in self._totals.items():
            parts.append(fold_lanes(self._function, total.get()))
            total.set(identity(self._function, dtype, lanes))
        return functools.reduce(COMBINE[self._function], parts or [identity(self._function, dtype)])


def loop(start: Number, stop: Number, step: Number = 1, unroll: int = 1) -> Iterator[Number]:
    """`for i in loop(...)` emits its body once, or for each trip if there are known to be at most `unroll`."""
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        trips = range(start, stop, step)
        if len(trips) <= unroll:
            yield from trips
            return
    emit = builder()
    counter = Register(as_value(start))
    body, after = emit.append_basic_block("loop"), emit.append_basic_block("after")
    emit.cbranch((as_value(start) < stop).ir, body, after)
    emit.position_at_end(body)
    index = counter.get()
    yield index
    following = index.like(emit.add(index.ir, as_value(step).ir, flags=["nsw"]))
    counter.set(following)
    emit.cbranch((following < stop).ir, body, after)
    emit.position_at_end(after)


def stretches(begin: Number, end: Number, lanes: int) -> Iterator[tuple[Number, int, Number]]:
    """Loops that cover [begin, end). Each trip gets a start, a width, and how many lanes of that width count."""
    whole = end - (end - begin) % lanes
    for start in loop(begin, whole, lanes):
        yield start, lanes, lanes
    if isinstance(whole, int) and isinstance(end, int):
        if whole < end:
            yield whole, power_of_two(end - whole), end - whole
    else:
        narrow = min(lanes, max(lanes // 4, target().lanes))
        for start in loop(whole, end, narrow):
            yield start, narrow, minimum(end - start, narrow)


def when(condition: Value | bool) -> Iterator[None]:
    """`for _ in when(...)` is an `if`. A condition known at compile time emits its body or nothing."""
    if condition is False:
        return
    branch: AbstractContextManager = nullcontext() if condition is True else builder().if_then(condition.ir)
    with branch:
        yield
