"""Loops and branches inside a staged function."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from armlet.backends.neon.vector.values import Number, Value, as_value, builder, minimum, power_of_two, target


class Registers:
    """Values that a loop or a branch changes."""

    def __init__(self, initial: Sequence[Value]) -> None:
        self._kinds = list(initial)
        with builder().goto_entry_block():
            self._cells = [builder().alloca(x.ir.type) for x in initial]
        self.set(initial)

    def get(self) -> list[Value]:
        return [kind.like(builder().load(cell)) for kind, cell in zip(self._kinds, self._cells, strict=True)]

    def set(self, values: Sequence[Value]) -> None:
        for value, cell in zip(values, self._cells, strict=True):
            builder().store(value.ir, cell)


class Register:
    """One such value."""

    def __init__(self, initial: Value) -> None:
        self._registers = Registers([initial])

    def get(self) -> Value:
        return self._registers.get()[0]

    def set(self, value: Value) -> None:
        self._registers.set([value])


class Total(Register):
    """A register that can be made inside the loop that adds to it. It holds `initial` again after each `take`."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        with builder().goto_entry_block():
            super().__init__(initial)

    def take(self) -> Value:
        total = self.get()
        self.set(self._initial)
        return total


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
