import numpy as np
import pytest

from tests.passes.support import conv, kinds, noise, start


def batch_norm(net, x):
    count = x.shape[-1]
    scale, mean, deviation, offset = noise(4, count, dtype=x.dtype)
    return net.add(net.mul(scale, net.div(net.sub(x, mean), np.abs(deviation) + 1)), offset)


def with_specials(*shape):
    values = noise(*shape)
    values.flat[[0, values.size // 2, -1]] = np.inf, np.nan, -np.inf
    return {"x": values}


CASES = {
    "after a convolution": (lambda net, x: batch_norm(net, conv(net, x, padding="same")), "Conv"),
    "after a product": (lambda net, x: batch_norm(net, net.matmul(x, noise(4, 5))), "MatMul"),
    "after a reshape": (lambda net, x: batch_norm(net, net.reshape(conv(net, x), (-1, 4))), "Conv Reshape"),
    "a repeated scale": (lambda net, x: net.mul(conv(net, x), net.broadcast_to(noise(4), (1, 4, 5, 4))), "Conv"),
    "before a convolution": (lambda net, x: conv(net, batch_norm(net, x)), "Conv"),
    "before groups": (lambda net, x: conv(net, batch_norm(net, x), 6, groups=2), "Conv"),
    "before a product": (lambda net, x: net.matmul(batch_norm(net, x), noise(4, 5)), "MatMul"),
    "before a reshape": (
        lambda net, x: net.matmul(net.reshape(batch_norm(net, x), (-1, 4)), noise(4, 5)),
        "Reshape MatMul",
    ),
    "scale before padding": (lambda net, x: conv(net, net.mul(x, noise(4)), padding="same"), "Conv"),
    "offset before padding": (lambda net, x: conv(net, net.add(x, noise(4)), padding="same"), "add Conv"),
    "large offset": (lambda net, x: conv(net, net.sub(x, 1e6)), "add Conv"),
    "pixel scales": (lambda net, x: net.mul(conv(net, x), noise(5, 1)), "Conv mul"),
    "zero scale": (lambda net, x: net.mul(conv(net, x), [1.0, 0.0, 2.0, 3.0]), "Conv mul"),
    "infinite scale": (lambda net, x: net.mul(conv(net, x), np.inf), "Conv mul"),
    "infinite offset": (lambda net, x: net.add(conv(net, x), np.inf), "Conv add"),
    "weights that would vanish": (lambda net, x: net.mul(net.matmul(x, noise(4, 5) * 1e-35), 1e-15), "MatMul mul"),
    "two scales": (lambda net, x: net.mul(net.div(x, 3.0), noise(4)), "mul"),
    "two offsets": (lambda net, x: net.add(net.sub(x, 3.0), noise(4)), "add"),
    "two pairs": (lambda net, x: net.add(net.mul(net.add(net.mul(x, 2.5), 1.0), noise(4)), 4.0), "mul add"),
    "constants on two axes": (lambda net, x: net.mul(net.mul(x, noise(4)), noise(7, 1)), "mul mul"),
    "identities": (lambda net, x: net.add(net.mul(x, 1.0), 0.0), ""),
    "identity that broadcasts": (lambda net, x: net.mul(x, np.ones((2, 1, 1, 1), np.float32)), "mul"),
    "rounding by a large offset": (lambda net, x: net.sub(net.add(x, 12582912.0), 12582912.0), "add add"),
    "division by zero": (lambda net, x: net.div(x, 0.0), "div"),
    "subtraction from a constant": (lambda net, x: net.sub(1.0, x), "sub"),
}


@pytest.mark.parametrize("feed", [None, with_specials(1, 6, 7, 4)], ids=["finite", "specials"])
@pytest.mark.parametrize("name", CASES)
def test_constants(name, feed):
    build, expected = CASES[name]
    net, x = start(1, 6, 7, 4)
    assert kinds(net, build(net, x), feed=feed) == expected


def test_a_convolution_that_others_read_is_not_repeated():
    net, x = start(1, 6, 7, 4)
    y = conv(net, x)
    assert kinds(net, net.mul(y, 3.0), y) == "Conv mul"


def test_shared_weights_are_not_copied():
    net, x = start(3, 4)
    weights = net.constant(noise(4, 4))
    y = net.mul(net.matmul(net.tanh(net.mul(net.matmul(x, weights), 3.0)), weights), 3.0)
    assert kinds(net, y) == "MatMul mul tanh MatMul mul"


def test_a_division_before_a_floor_stays_exact():
    net, x = start(200)
    y = net.elementwise("floor", net.add(net.div(x, 41.0), 0.0))
    assert kinds(net, y, feed={"x": np.arange(200, dtype=np.float32) * 41}, tolerance=0) == "div floor"


def test_integers_keep_their_division():
    net, x = start(9, dtype=np.int32)
    assert kinds(net, net.mul(net.div(x, 4), 4)) == "div mul"


def test_float16_gains_no_rounded_constant():
    net, x = start(1, 6, 7, 4, dtype=np.float16)
    assert kinds(net, batch_norm(net, conv(net, x)), tolerance=0) == "Conv add div mul add"


def test_float16_takes_a_first_bias():
    net, x = start(3, 4, dtype=np.float16)
    assert kinds(net, net.add(net.matmul(x, noise(4, 5, dtype=x.dtype)), 0.3), tolerance=1e-3) == "MatMul"
