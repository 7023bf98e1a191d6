import array
import platform
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import armlet
from tests.support import accumulator, dense, integers, onnx_model


class DLPackOnly:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


def unaligned(x):
    result = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    result[...] = x
    return result


LAYOUTS = {
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "unaligned": unaligned,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}
DISGUISES = LAYOUTS | {
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "subclass": np.ma.array,
    "buffer": memoryview,
    "dlpack": DLPackOnly,
    "lists": lambda x: x.astype(int).tolist(),
}


def identity(shape, dtype=np.float32, quantization=None):
    net = armlet.Network()
    net.output("y", net.input("x", shape, dtype, quantization))
    return armlet.load(net)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_any_form_of_an_array_gives_the_same_answer(backends, disguise):
    net, meaning = dense()
    model, x = armlet.load(net, backends), integers(2, 8)
    for given in (x, DISGUISES[disguise](x), {"x": DISGUISES[disguise](x)}):
        assert_array_equal(model.run(given)["y"], meaning(x), strict=True)


def test_integers_are_converted_if_they_fit():
    model = identity((2,), np.int32)
    for given in (np.int64([1, 0]), np.uint8([1, 0]), [True, False], array.array("h", [1, 0]), b"\1\0"):
        assert_array_equal(model.run(given)["y"], np.int32([1, 0]), strict=True)


@pytest.mark.parametrize(
    ("info", "given", "message"),
    [
        (((2,), np.int8, armlet.Quantization(0.5, -3)), np.float32([1, 2]), r"np.rint\(x / 0.5\) - 3, -128, 127"),
        (((2,), np.int8, armlet.Quantization(0.5, -3)), np.uint8([1, 2]), "quantise"),
        (((2,), np.int8, armlet.Quantization(0.5, -3)), [0.5, 1], "quantise"),
        (((2,),), np.uint8([1, 2]), "scaled as the model was trained"),
        (((2,),), np.complex64([1, 2]), "astype"),
        (((2,),), np.float64([1e300, 0]), "too large"),
        (((2,), np.int32), np.float32([1, 2]), "astype"),
        (((2,), np.int32), np.int64([1, 2**31]), "do not fit"),
        (((2,), bool), np.int64([1, 2]), "astype"),
        (((1, 3, 8, 8),), np.zeros((1, 8, 8, 3), "f"), r"channels first .* x.transpose\(0, 3, 1, 2\)"),
        (((1, None, 8, 3),), np.zeros((3, 5, 8), "f"), r"channels last .* x\[None\].transpose\(0, 2, 3, 1\)"),
        (((1, 8),), np.zeros(8, "f"), "batch axis"),
        ((("n", 8),), np.zeros((2, 9), "f"), r"expected float32\['n',8\], got float32\[2,9\]"),
        (((2,),), ["a", "b"], "pass numbers"),
        (((),), None, "pass numbers"),
        (((2, 2),), [[1, 2], [3]], "cannot make an array"),
        (((2,),), {"z": [1, 2]}, r"expected the inputs \['x'\], got \['z'\]"),
        (((2,),), {"x": [1, 2], 3: 4}, "expected the inputs"),
    ],
)
def test_a_conversion_that_could_change_the_meaning_says_what_to_do(info, given, message):
    with pytest.raises(armlet.InputError, match=message):
        identity(*info).run(given)


def test_open_axes_of_one_name_must_agree():
    net = armlet.Network()
    net.output("y", net.add(net.input("a", ("n",)), net.input("b", ("n",))))
    with pytest.raises(armlet.InputError, match="expected 'n' to be 3 as in 'a', got 1"):
        armlet.load(net, "ref").run({"a": [1, 2, 3], "b": [1]})


def test_an_exporters_names_only_explain_a_failure():
    model = onnx_model([helper.make_node("Add", ["a", "b"], ["y"])], {"a": ["n"], "b": ["n"]}, {"y": ["n"]})
    model = armlet.load(model.SerializeToString(), "ref")
    assert model.run({"a": [1, 2, 3], "b": [1]})["y"].tolist() == [2, 3, 4]
    with pytest.raises(armlet.InputError, match="expected 'n' to be 3 as in 'a', got 2"):
        model.run({"a": [1, 2, 3], "b": [1, 2]})


def test_shapes_replace_the_declared_ones(backends):
    net, meaning = dense()
    model = armlet.load(net, backends, shapes={"x": (3, 8)})
    assert (model.inputs[0].shape, model.outputs[0].shape) == ((3, 8), (3, 8))
    assert_array_equal(model.run(integers(3, 8))["y"], meaning(integers(3, 8)))
    with pytest.raises(armlet.InputError):
        model.run(integers(2, 8))


@pytest.mark.parametrize("layout", [np.copy, *LAYOUTS.values()], ids=["plain", *LAYOUTS])
def test_a_supplied_output_is_filled_and_returned(backends, layout):
    net, meaning = dense()
    model, x, y = armlet.load(net, backends), integers(2, 8), layout(np.zeros((2, 8), np.float32))
    for given in (x, 2 * x):  # the second takes the shortcut
        assert model.run(given, {"y": y})["y"] is y
        model.run(-given)
        assert_array_equal(y, meaning(given))
    with pytest.raises(armlet.InputError, match="output 'y'"):
        model.run(x, y[:1])


def test_a_size_that_the_model_cannot_take_is_named():
    node = helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[5])
    model = armlet.load(onnx_model([node], {"x": (1, 1, "n")}, {"y": None}).SerializeToString(), "ref")
    with pytest.raises(armlet.ModelError, match=r"MaxPool.*'x': \(1, 1, 2\)"):
        model.run(integers(1, 1, 2))


@pytest.mark.parametrize("shift", [0, 3, 8])
def test_an_output_may_overlap_an_input(backends, shift):
    net = armlet.Network()
    x = net.input("x", (16,))
    net.output("y", net.index(x, slice(None, None, -1)))
    net.output("z", net.add(x, 1))
    storage = np.arange(24, dtype=np.float32)
    results = armlet.load(net, backends).run(storage[:16], {"y": storage[shift : shift + 16]})
    assert results["y"].tolist() == list(range(15, -1, -1))
    assert results["z"].tolist() == list(range(1, 17))


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"z": np.zeros(3, "f")}, "expected outputs among"),
        ([0, 0, 0], "expected a NumPy array"),
        (np.zeros(4, "f"), r"output 'y': expected an array of float32\[3\]"),
        (np.zeros(8, "f")[::2], r"output 'y': expected an array of float32\[3\]"),
        (np.zeros(3, "d"), r"output 'y': expected an array of float32\[3\]"),
        (np.broadcast_to(np.zeros(3, "f"), 3), "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(3, "f"), strides=(0,)), "room for every element"),
    ],
)
def test_a_bad_output_is_refused_and_leaves_the_state_alone(backends, outputs, message):
    model = armlet.load(accumulator(), backends)
    model.run([1, 2, 3])
    with pytest.raises(armlet.InputError, match=message):
        model.run([1, 1, 1], outputs)
    assert model.run([0, 0, 0])["y"].tolist() == [1, 2, 3]


def test_every_output_is_an_array_of_its_own(backends):
    net = armlet.Network()
    x = net.input("x", (2,))
    doubled = net.add(x, x)
    for name, tensor in {"input": x, "a": doubled, "b": doubled, "constant": net.constant([5.0, 6.0])}.items():
        net.output(name, tensor)
    model, given = armlet.load(net, backends), np.float32([1, 2])
    for _ in range(3):
        results = model.run(given)
        for result, wanted in zip(results.values(), [[1, 2], [2, 4], [2, 4], [5, 6]], strict=True):
            assert result.tolist() == wanted
            result[...] = 0
    with pytest.raises(armlet.InputError, match="overlap"):
        model.run(given, {"a": results["a"], "b": results["a"]})


def test_the_advice_for_a_quantised_input_gives_the_right_integers():
    net = armlet.Network()
    net.output("y", net.input("x", (3,), np.int8, armlet.Quantization(1 / 255, -128)))
    model = armlet.load(net, "ref")
    for x, pattern in ((np.uint8([0, 51, 255]), r"pass (.*), or else"), (np.array([0, 0.2, 1]), r"0 to 1\) with (.*)")):
        with pytest.raises(armlet.InputError) as refusal:
            model.run(x)
        advised = eval(re.search(pattern, str(refusal.value))[1], {"np": np, "x": x})
        assert model.run(advised)["y"].tolist() == [-128, -77, 127]


def test_a_target_that_this_cpu_lacks_is_not_blamed_on_a_layer():
    foreign = "avx2" if platform.machine() in ("aarch64", "arm64") else "neon"
    with pytest.raises(armlet.OptionError, match=r"^this machine"):
        armlet.load(dense()[0], target=foreign)
