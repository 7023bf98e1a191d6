"""Operators that draw random numbers. Two seeds of zero stand for none."""

from armlet import ops
from armlet.building.tracer import Tracer
from armlet.graph import Tensor
from armlet.importers.tflite.table import converts, family, integer, integers


def _seed(*seeds: int) -> tuple[int, ...]:
    return seeds if any(seeds) else ()


def _random(distribution: str, net: Tracer, shape: Tensor, *, seed: int = 0, seed2: int = 0) -> Tensor:
    return net.layer(ops.Random(distribution, integers(net, shape, "the shape"), seed=_seed(seed, seed2)))


family(_random, {"RANDOM_UNIFORM": "uniform", "RANDOM_STANDARD_NORMAL": "normal"})


@converts("MULTINOMIAL")
def multinomial(net: Tracer, logits: Tensor, count: Tensor, *, seed: int = 0, seed2: int = 0) -> Tensor:
    op = ops.Multinomial(integer(net, count, "the number of samples"), _seed(seed, seed2))
    return net.cast(net.layer(op, logits), net.like[0].dtype)
