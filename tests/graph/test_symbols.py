"""Code that is run on symbols must give what it gives on numbers, in every call that passes its guards."""

import operator

import numpy as np
import pytest

from armlet.graph.formulas import Table, bound, checker, evaluator
from armlet.graph.sizes import Cells, Symbols, at_most, bounds, maximum, minimum, same

OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    minimum,
    maximum,
    min,
    max,
    lambda a, b: a // b if b != 0 else a,
    lambda a, b: a % b if b != 0 else a,
    lambda a, b: -(-a // 4) * 4 + b,
    lambda a, b: a if a == b else b - 1,
    lambda a, b: a + 1 if a <= b else abs(b),
    lambda a, b: Cells.of(slice(a, b, 2), 20).length,
    lambda a, b: Cells.of(slice(a, None, -3), abs(b)).length,
]


def program(seed, values):
    rng, values = np.random.default_rng(seed), [*values, 1, 2, 3, -2, 16]
    for _ in range(6):
        a, b = values[rng.choice([0, 1, len(values) - 1, -2])], values[rng.integers(len(values))]
        values.append(OPERATIONS[rng.integers(len(OPERATIONS))](a, b))
    return tuple(values)


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_formulas_guards_and_bounds_are_sound(first):
    served = 0
    for seed in range(first, first + 200):
        rng = np.random.default_rng(seed)
        with Symbols().active() as symbols:
            sizes = program(seed, [symbols.new(int(rng.integers(2, 30)), 0), symbols.new(int(rng.integers(-9, 30)))])
            ranges = [bounds(size) for size in sizes]
            claims = [(same(a, sizes[-1]), at_most(a, sizes[-1])) for a in sizes]
        passes, evaluate = checker(symbols.guards.values()), evaluator(sizes)
        assert passes([0, *symbols.hints[1:]])
        for values in filter(passes, rng.integers((0, 0, -20), (1, 60, 60), (60, 3)).tolist()):
            want, served = program(seed, values[1:]), served + 1
            assert evaluate(values) == bound(sizes, values) == want, seed
            assert all(low <= n <= high for n, (low, high) in zip(want, ranges, strict=True)), seed
            for n, (is_same, is_at_most) in zip(want, claims, strict=True):
                assert (n == want[-1]) >= is_same
                assert (n <= want[-1]) >= is_at_most
    assert served > 200 * 15


def test_a_table_has_a_row_for_each_position():
    table = Table.of([2, 1, 3], lambda i, j, k: [10 * i + j + k, maximum(k - 1, 0)])
    assert table.array().tolist() == [[0, 0], [1, 0], [2, 1], [10, 0], [11, 0], [12, 1]]
