"""Checking that an operator which is traced with symbols holds at sizes other than its example's."""

import numpy as np

import armlet
from armlet.model.inputs import open_extents
from armlet.model.loader import read_network
from tests.fuzz.open_sizes import Generalizing


def other_sizes(feeds):
    """The feeds with each extent in turn made larger, wherever it occurs."""
    for old in sorted({n for x in feeds.values() for n in x.shape if 1 < n < 100}):
        yield {name: np.resize(x, [n + 2 * (n == old) for n in x.shape]) for name, x in feeds.items()}


def outcome(model, feeds):
    try:
        return model.run(feeds)
    except armlet.ArmletError:
        return None


def check_other_sizes(data, feeds, backends, rtol, atol):
    network = read_network(data)
    shapes = {name: open_extents(network.inputs[name].info, x.shape) for name, x in feeds.items()}
    general = armlet.Model(network, armlet.Options(backends, threads=1), shapes, store=Generalizing())
    for other in [feeds, *other_sizes(feeds)]:
        general.reset_state()
        got = outcome(general, other)
        want = outcome(armlet.load(network, "ref", shapes=shapes), other)
        assert (got is None) == (want is None)
        for name in want or ():
            np.testing.assert_allclose(got[name], want[name], rtol, atol, strict=True)
