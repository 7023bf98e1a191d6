"""The Fourier transform."""

import math

import numpy as np

from armlet.backends.neon.kernels.fourier import Fourier, roots_of_unity
from armlet.backends.neon.lowering.context import Context
from armlet.backends.neon.lowering.mapping import dense
from armlet.backends.neon.lowering.table import lowers
from armlet.graph import Layer
from armlet.ops.signal import Rfft

_LARGEST_RADIX = 512  # the time grows with it, and ref's does not
_MOST_LANES = 4  # more would push the points of a usual frame out of the first cache


def _radices(length: int) -> tuple[int, ...]:
    """Factors of the number of complex points: fours, and then primes."""
    left, radices = length if length % 2 else length // 2, []
    for radix in (4, *range(2, math.isqrt(left) + 1)):
        while left % radix == 0:
            left //= radix
            radices.append(radix)
    return (*radices, left) if left > 1 else tuple(radices)


def _declines(op: Rfft, layer: Layer) -> str | None:
    length = int(layer.inputs[0].shape[-1])
    is_slow = max(_radices(length), default=1) > _LARGEST_RADIX
    return f"a transform of length {length} has a prime factor above {_LARGEST_RADIX}" if is_slow else None


@lowers(Rfft, declines=_declines)
def rfft(context: Context, op: Rfft, layer: Layer) -> None:
    (x,), (y,) = layer.inputs, layer.outputs
    length, frames = int(x.shape[-1]), math.prod(x.shape[:-1])
    radices, lanes = _radices(length), min(context.target.vector_bytes // 8, _MOST_LANES)
    count = math.prod(radices)
    points, spare = context.scratch(*((2 * lanes * n, np.float64) for n in (count, max(radices, default=1))))
    fields = {
        "x": dense(context, context.view(x)),
        "y": context.output(y),
        "frames": frames,
        "order": np.arange(0, length, length // count).reshape(radices).T.ravel(),  # with their digits reversed
        "roots": roots_of_unity(length),
        "points": points,
        "spare": spare,
    }
    tasks = (frames + lanes - 1) // lanes
    context.emit(Fourier(length, radices, lanes), fields, tasks, tasks * count * (8 + sum(radices)))
