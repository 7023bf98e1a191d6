import numpy as np
import pytest
from numpy.testing import assert_allclose

import armlet
from armlet import ops


@pytest.mark.aarch64
@pytest.mark.parametrize("length", [2048, 400, 154, 45])
def test_quiet_bins_keep_their_digits_beside_a_loud_one(length):
    """As in a recording's padding: each frame is only the window, and the model takes a root of every bin."""
    net = armlet.Network()
    net.output("y", net.layer(ops.Rfft(), net.input("x", (None, length))))
    model, window = armlet.load(net, ["neon"]), np.hanning(length + 1)[:-1]
    for frames in (5, 1, 10):
        x = np.outer(np.linspace(0.3, 1, frames), window).astype(np.float32)
        got = model.run(x)["y"].view(np.complex64)[..., 0]
        assert_allclose(got, np.fft.rfft(x.astype(np.float64)), rtol=1e-6, atol=1e-11)
