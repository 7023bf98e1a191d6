"""Signal processing."""

import numpy as np

from armlet.backends.ref.table import implements
from armlet.graph import Layer
from armlet.ops.signal import Rfft


@implements(Rfft)
def rfft(op: Rfft, layer: Layer, x: np.ndarray) -> np.ndarray:
    spectrum = np.fft.rfft(x.astype(np.float64))
    return np.stack([spectrum.real, spectrum.imag], -1)
