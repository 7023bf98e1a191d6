"""Small ONNX models, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import armlet
from armlet.tools import peers


class Fed:
    """Marks an operand as an input of the model. Other arrays become initialisers."""

    def __init__(self, array):
        self.array = np.asarray(array)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def stored(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


def declare(name, dtype=np.float32, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def node(operator, inputs, outputs, **attributes):
    """Names are separated by commas, the operator may start with a domain, and attributes may end in "_"."""
    attributes = {name.rstrip("_"): value for name, value in attributes.items()}
    domain, _, name = operator.rpartition(".")
    return helper.make_node(name, inputs.split(",") if inputs else [], outputs.split(","), domain=domain, **attributes)


def graph(nodes, inputs, outputs, constants=None):
    tensors = [
        x if isinstance(x, onnx.TensorProto) else numpy_helper.from_array(np.asarray(x), name)
        for name, x in (constants or {}).items()
    ]
    results = [onnx.ValueInfoProto(name=x) if isinstance(x, str) else x for x in outputs]
    return helper.make_graph(nodes, "graph", inputs, results, tensors)


def model(nodes, feeds, outputs, constants=None, opset=17, functions=()):
    """`feeds` holds the inputs' arrays, or their declarations."""
    inputs = [declare(name, x.dtype, x.shape) for name, x in feeds.items()] if isinstance(feeds, dict) else feeds
    opsets = [helper.make_opsetid(*entry) for entry in (("", opset), ("com.microsoft", 1), ("local", 1))]
    return helper.make_model(
        graph(nodes, inputs, outputs, constants), opset_imports=opsets, ir_version=10, functions=functions
    )


def single(operator, *operands, opset=17, outputs=1, **attributes):
    """A model of one node, and its inputs. An operand of None is left out."""
    operands = operands[: max(i + 1 for i, x in enumerate(operands) if x is not None)]
    named = {f"x{i}": x for i, x in enumerate(operands) if x is not None}
    feeds = {name: x.array for name, x in named.items() if isinstance(x, Fed)}
    constants = {name: x for name, x in named.items() if name not in feeds}
    inputs = ",".join("" if x is None else f"x{i}" for i, x in enumerate(operands))
    results = [f"y{i}" for i in range(outputs)]
    return model([node(operator, inputs, ",".join(results), **attributes)], feeds, results, constants, opset), feeds


def run(proto, feeds, backend="ref", **options):
    return list(armlet.load(proto.SerializeToString(), [backend], cache=False, **options).run(feeds).values())


def run_peer(proto, feeds):
    pytest.importorskip("onnxruntime")
    return list(peers.onnxruntime(proto.SerializeToString(), 1, oracle=True)(feeds).values())


def assert_agrees(proto, feeds, backend="ref", atol=1e-5):
    for got, wanted in zip(run(proto, feeds, backend), run_peer(proto, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=atol, strict=True)


def case(operator, *operands, **keywords):
    """Arguments for `single`, as a test's parameter. The first operand is the model's input."""
    first, *others = operands
    return pytest.param(single(operator, Fed(first), *others, **keywords), id=f"{operator}-{keywords.get('opset', 17)}")
