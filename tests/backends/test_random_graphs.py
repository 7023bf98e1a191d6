"""`python -m tests.backends.test_random_graphs COUNT [FIRST_SEED [TARGET]]` runs more seeds.

Unlike `tests.fuzz`, these reach neon as they are, so that every view and home survives to be lowered.
"""

import numpy as np
import pytest

from armlet import ops
from tests.backends.graphs import MOST_THREADS, Sketch, run_seeds


def random_layer(net, x):
    d, rank = net.draw, x.rank
    axis, like = d.number(0, rank - 1), d.like(x.dtype, 8)

    def other(shape):
        array = d.array(shape, x.dtype)
        return net.constant(array, quantization=x.quantization) if d.chance(0.3) else net.feed(array, x.quantization)

    def resample():
        indices = d.rng.integers(0, x.shape[axis], (d.one(1, 3), 2))
        return net.layer(ops.Resample((axis,), (indices,), (np.full(indices.shape, 0.5, np.float32),)), x)

    def conv():
        groups = d.one(1, x.shape[-1])
        return net.convolve(x, groups * d.one(1, 2), (d.one(1, 2),) * (rank - 2), groups=groups, padding="same")

    moves = [
        lambda: net.transpose(x, d.rng.permutation(rank).tolist()),
        lambda: net.reshape(x, d.rng.permutation(x.shape).tolist()),
        lambda: net.along(x, axis, d.one(slice(None, None, -1), slice(None, None, 2), slice(-1, None))),
        lambda: net.broadcast_to(x, [n if n > 1 else d.one(1, 3) for n in x.shape]),
        lambda: net.concat([x, d.one(x, other(x.shape))][:: d.one(1, -1)], d.one(axis, -1)),
        lambda: net.pad(x, [(d.one(0, 0, 1), d.one(0, 0, 2)) for _ in x.shape], d.one("constant", "edge", "wrap")),
    ]
    computations = [
        lambda: net.elementwise("add", x, other([d.one(n, n, 1) for n in x.shape]), like=like),
        lambda: net.elementwise("maximum", x, net.along(x, axis, slice(1))),
        lambda: net.layer(ops.Reduce(d.one("max", "mean"), (axis,), True), x),
        lambda: net.layer(ops.Pool("max", (2,) * (rank - 2), padding="same", channels_first=d.chance()), x),
        lambda: net.matmul(x, other((*x.shape[: d.one(0, rank - 2)], x.shape[-1], d.one(1, 5))), like=like),
        lambda: net.softmax(x, axis, like=d.like(x.dtype, 1)),
        lambda: net.gather(x, d.rng.integers(0, x.shape[axis], 2), axis),
        resample,
        conv,
    ]
    return d.one(*d.one(moves, computations))()


def check_random_graph(seed, target=None):
    net = Sketch(seed)
    d = net.draw
    shape = [d.one(1, 1, 2, 3, 5, 9) for _ in range(d.number(3, 4))]
    tensors = [net.random(*shape, dtype=d.one("float32", "float32", "int8", "uint8"))]
    for _ in range(d.number(2, 6)):
        tensors.append(random_layer(net, tensors[-1]))
    outputs = [x for x in tensors[1:-1] if d.chance(0.15)] + tensors[-1:]
    options = {"target": target, "threads": d.number(1, MOST_THREADS), "symbolic": d.chance(0.4)}
    net.check(*outputs, at_end=d.chance(0.7), scale=50, **options)


@pytest.mark.parametrize("seed", range(20))
def test_random_views_between_layers(seed):
    check_random_graph(seed)


if __name__ == "__main__":
    run_seeds(check_random_graph)
