import math

import numpy as np
import pytest

from tests.passes.support import kinds, noise, planar_conv, rewritten, start


def erf(net, x, divisor=1.4142135):
    return net.elementwise("erf", net.div(x, divisor))


def tanh(net, x, cubic=0.044715):
    return net.tanh(net.mul(net.add(x, net.mul(cubic, net.elementwise("pow", x, 3))), math.sqrt(2 / math.pi)))


def factored_tanh(net, x):
    return net.tanh(net.mul(net.mul(x, 0.7978845608), net.add(1.0, net.mul(net.mul(x, 0.044715), x))))


def relu6(net, x, offset=3.0):
    return net.clip(net.add(x, offset), 0, 6)


def mean(net, x, axes=(-1,)):
    return net.reduce("mean", x, axes, keep_dims=True)


def rms_norm(net, x, axes=(-1,)):
    return net.div(x, net.elementwise("sqrt", net.add(mean(net, net.elementwise("pow", x, 2), axes), 1e-3)))


def layer_norm(net, x, axes=(-1,)):
    return rms_norm(net, net.sub(x, mean(net, x, axes)), axes)


def keras_norm(net, x):
    average = mean(net, x)
    variance = mean(net, net.elementwise("squared_difference", x, average))
    k = net.mul(net.elementwise("rsqrt", net.add(variance, 1e-3)), noise(8))
    return net.add(net.mul(x, k), net.sub(noise(1, 8), net.mul(average, k)))


def reciprocal_norm(net, x):
    return net.mul(x, net.div(1.0, net.elementwise("sqrt", net.add(1e-3, mean(net, net.mul(x, x))))))


def hard_sigmoid(net, x, slope):
    return net.elementwise("hard_sigmoid", x, parameters=(slope, 0.5))


CASES = {
    "gelu, halved last": (lambda net, x: net.mul(net.mul(x, net.add(erf(net, x), 1.0)), 0.5), "gelu"),
    "gelu, x halved": (lambda net, x: net.mul(net.mul(x, 0.5), net.add(1.0, erf(net, x))), "gelu"),
    "gelu, gate halved": (lambda net, x: net.mul(net.add(net.mul(erf(net, x), 0.5), 0.5), x), "gelu"),
    "another erf": (lambda net, x: net.mul(x, net.add(erf(net, x, 1.4), 1.0)), "mul erf add mul"),
    "another offset": (lambda net, x: net.mul(x, net.add(erf(net, x), 2.0)), "mul erf add mul"),
    "tanh gelu": (lambda net, x: net.mul(net.mul(0.5, x), net.add(tanh(net, x), 1.0)), "gelu_tanh"),
    "factored gelu": (lambda net, x: net.mul(net.mul(0.5, x), net.add(factored_tanh(net, x), 1.0)), "gelu_tanh"),
    "another tanh": (
        lambda net, x: net.mul(x, net.add(tanh(net, x, 0.05), 1.0)),
        "square mul mul add mul tanh add mul",
    ),
    "hard swish, divided last": (lambda net, x: net.div(net.mul(x, relu6(net, x)), 6.0), "hard_swish"),
    "hard swish, gate scaled": (lambda net, x: net.mul(net.mul(relu6(net, x), 1 / 6), x), "hard_swish"),
    "hard swish, by hard sigmoid": (lambda net, x: net.mul(x, hard_sigmoid(net, x, 1 / 6)), "hard_swish"),
    "another slope": (lambda net, x: net.mul(x, hard_sigmoid(net, x, 0.2)), "hard_sigmoid mul"),
    "another gated value": (lambda net, x: net.mul(net.tanh(x), relu6(net, x)), "tanh add clip mul"),
    "hard sigmoid": (lambda net, x: net.div(relu6(net, x, 2.0), 6.0), "hard_sigmoid"),
    "another divisor": (lambda net, x: net.div(relu6(net, x), 5.0), "add clip mul"),
    "square": (lambda net, x: net.elementwise("pow", x, 2), "square"),
    "root": (lambda net, x: net.elementwise("pow", x, 0.5), "sqrt"),
    "another power": (lambda net, x: net.elementwise("pow", x, 1.5), "pow"),
    "layer norm": (layer_norm, "Normalize"),
    "layer norm of two axes": (lambda net, x: layer_norm(net, x, (1, 2)), "Reshape Normalize Reshape"),
    "rms norm": (rms_norm, "Normalize"),
    "rms norm by a reciprocal": (reciprocal_norm, "Normalize"),
    "keras layer norm": (keras_norm, "Normalize mul add"),
    "norm of another axis": (lambda net, x: rms_norm(net, x, (1,)), "square Reduce add sqrt div"),
    "mean of another axis": (lambda net, x: rms_norm(net, net.sub(x, mean(net, x, (1,)))), "Reduce sub Normalize"),
}


@pytest.mark.parametrize("special", [0, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", CASES)
def test_formulas(name, special):
    build, expected = CASES[name]
    net, x = start(2, 3, 8)
    values = noise(2, 3, 8) * 3
    values[0, 0, 0] = special
    assert kinds(net, build(net, x), feed={"x": values}) == expected


def test_a_gate_that_others_read_is_computed_once():
    net, x = start(2, 8)
    gate = erf(net, x)
    assert kinds(net, net.mul(x, net.add(gate, 1.0)), gate) == "mul erf add mul"


def test_float64_constants_must_be_right_to_float64():
    net, x = start(2, 8, dtype=np.float64)
    assert "erf" in kinds(net, net.mul(x, net.add(erf(net, x), 1.0)), tolerance=1e-14)


def test_a_norm_of_planar_channels_is_found_once_they_are_last():
    net, x = start(1, 3, 5, 6)
    graph = rewritten(net, planar_conv(net, layer_norm(net, planar_conv(net, x), (1,))))
    assert [layer.op.kind for layer in graph.layers] == ["Transpose", "Conv", "Normalize", "Conv", "Transpose"]
