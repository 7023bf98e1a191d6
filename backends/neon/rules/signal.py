"""The Fourier transform, as two small matrix multiplications (Cooley and Tukey's factoring, taken once)."""

import math

import numpy as np

from armlet.backends.neon.lowering.context import Context
from armlet.backends.neon.lowering.graph import lower_layers
from armlet.backends.neon.lowering.table import lowers
from armlet.graph import Layer, Tensor
from armlet.ops.builder import Builder
from armlet.ops.signal import Rfft

_LARGEST_MATRIX = 1 << 24


def _factors(n: int) -> tuple[int, int]:
    coarse = max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
    return coarse, n // coarse


def _turns(exponents: np.ndarray, n: int) -> np.ndarray:
    return np.exp(-2j * np.pi * (exponents % n) / n)


def _declines(op: Rfft, layer: Layer) -> str | None:
    n = int(layer.inputs[0].shape[-1])
    return (
        f"a transform of length {n} has no factors small enough" if 2 * n * _factors(n)[1] > _LARGEST_MATRIX else None
    )


@lowers(Rfft, declines=_declines)
def rfft(context: Context, op: Rfft, layer: Layer) -> None:
    (x,), (output,) = layer.inputs, layer.outputs
    n, frames = int(x.shape[-1]), math.prod(x.shape[:-1])
    coarse, fine = _factors(n)
    # Sample j1 * fine + j2 reaches bin k1 + coarse * k2. First over j1, for each k1; then over j2, for each k2.
    k1, j2, k2 = np.arange(coarse), np.arange(fine), np.arange(n // 2 // coarse + 1)
    first = _turns(np.outer(k1, k1), coarse)
    first = np.stack([first.real, first.imag], 1).reshape(2 * coarse, coarse)
    second = _turns(j2[:, None] * (k1[:, None, None] + coarse * k2), n)
    second = np.stack([second, 1j * second], 1).view(np.float64).reshape(coarse, 2 * fine, 2 * len(k2))

    net, signal = Builder(), Tensor(x.info)
    partial = net.matmul(first.astype(np.float32), net.reshape(signal, (frames, coarse, fine)))
    partial = net.transpose(net.reshape(partial, (frames, coarse, 2 * fine)), (1, 0, 2))
    bins = net.reshape(net.matmul(partial, second.astype(np.float32)), (coarse, frames, len(k2), 2))
    bins = net.reshape(net.transpose(bins, (1, 2, 0, 3)), (frames, len(k2) * coarse, 2))
    spectrum = net.reshape(net.along(bins, 1, slice(n // 2 + 1)), output.shape)
    context.views[signal] = context.view(x)
    lower_layers(context, [(part, (layer,)) for part in net.layers], deferred=set())
    context.views[output] = context.view(spectrum)
