"""Random networks with open axes, each at ten sizes: a plan with symbols must agree with ref's plan for that size.

    python -m tests.fuzz.open_sizes COUNT [FIRST_SEED [BACKEND]]

Every buffer that neon touches lies against a guard page.
"""

from dataclasses import dataclass

import numpy as np

import armlet
from armlet import ops
from armlet.ops.base import Composite
from armlet.storage.plans import PlanStore
from tests.backends.graphs import run_seeds
from tests.backends.parity import guard_pages, guarded
from tests.fuzz.random_networks import compare
from tests.fuzz.random_networks_generator import Generator

# Vectors have 4, 8 or 16 lanes, and tiles have up to 14 pixels.
EDGES = (2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 14, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129)


@dataclass(frozen=True)
class Smoothing(Composite):
    """A recurrence along one axis."""

    axis: int
    reverse: bool

    def expand(self, net, x):
        def step(states, items):
            new = net.elementwise("tanh", net.add(net.mul(states[0], 0.5), items[0]))
            return [new], [new]

        x = net.move_axis(x, self.axis, 0)
        _, (y,) = net.scan(step, [net.full(x.shape[1:], 0, x.info)], [x], self.reverse)
        return net.move_axis(y, 0, self.axis)


def recurrence(g, x):
    return g.net.layer(Smoothing(g.pick(g.spatial_axes), g.chance(0.5)), x)


def running_sum(g, x):
    return g.net.mul(g.net.layer(ops.CumSum(g.pick(g.spatial_axes), g.chance(0.5), g.chance(0.5)), x), 0.25)


def self_attention(g, x):
    last = g.to_channels_last(x)
    scores = g.net.mul(g.net.matmul(last, g.net.move_axis(last, -1, -2)), 0.1)
    return g.from_channels_last(g.net.matmul(g.net.softmax(scores, -1), last))


def doubled(g, x):
    axis = g.pick((0, *g.spatial_axes))
    return g.net.concat([x, g.net.along(x, axis, g.pick((slice(1, None), slice(None, None, -2), slice(3))))], axis)


class OpenGenerator(Generator):
    openness = ("batch", "size", "size", "batch and size")
    more_float_blocks = (recurrence, running_sum, self_attention, doubled) * 2

    def shapes(self):
        declared = next(iter(self.net.inputs.values())).shape
        open_axes = [axis for axis, n in enumerate(declared) if n < 0]
        largest = (129, 129, 33, 9, 6)[len(open_axes)] // (4 if open_axes == [0] else 1)
        for special in [None] * 8 + [1, 0]:
            shape = [n if n >= 0 else self.pick([edge for edge in EDGES if edge <= largest]) for n in declared]
            if special is not None and open_axes:
                shape[self.pick(open_axes)] = special
            yield shape


class Generalizing(PlanStore):
    generalizes = True


def _outcome(run):
    try:
        return run()
    except armlet.ModelError as error:
        return str(error).split("; the model may not take")[0]


def check(seed, backend=None):
    """Gives the number of plans that the ten sizes took."""
    case, plans = OpenGenerator(seed), set()
    options = armlet.Options(backends=(backend or "neon", "ref"), threads=1 + seed % 2)
    with guard_pages(at_end := seed % 4 > 0):
        model = armlet.Model(case.net, options, store=Generalizing())
        for shape in case.shapes():
            feed, shapes = case.feed(shape), dict.fromkeys(case.net.inputs, shape)
            want = _outcome(lambda: armlet.load(case.net, "ref", optimize=False, shapes=shapes).run(feed))  # noqa: B023
            got = _outcome(lambda: model.run({name: guarded(x, at_end) for name, x in feed.items()}))  # noqa: B023
            plans.update(model.plans)
            try:
                if isinstance(want, str) or isinstance(got, str):
                    assert got == want, f"{got!s:.200} is not {want!s:.200}"
                    continue
                for name in want:
                    compare(got[name], want[name], case.allowed_steps[name])
            except AssertionError as error:
                raise AssertionError(f"seed {seed} ({case}) on {np.array(shape)}: {error!s:.600}") from None
    return len(plans)


if __name__ == "__main__":
    run_seeds(check)
