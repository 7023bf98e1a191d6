"""float16 models pass float32 from node to node, and round at outputs and casts."""

import numpy as np
import pytest
from onnx import TensorProto

import armlet
from tests.importers.onnx.models import declare, graph, i64, model, node, normal, run

X = np.float16([300, 1, -2, 3])
SQUARES = node("Mul", "x,x", "squares")
ROOT = node("Sqrt", "kept", "y")


def branch(operator):
    return graph([node(operator, "squares", operator)], [], [declare(operator, np.float16)])


@pytest.mark.parametrize("backend", ["ref", "neon"])
@pytest.mark.parametrize(
    "between",
    [
        [node("Identity", "squares", "kept")],
        [node("Concat", "x,squares", "both", axis=0), node("Split", "both", "other,kept")],
        [node("Clip", "squares,zero", "kept")],
        [node("Cast", "squares", "wide", to=TensorProto.FLOAT), node("Sqrt", "wide", "z"), node("CastLike", "z,x", "a"),
         node("Mul", "a,a", "kept")],
        [node("If", "yes", "kept", then_branch=branch("Abs"), else_branch=branch("Neg"))],
        [node("NonZero", "x", "at"), node("Reshape", "at,flat", "all"), node("Gather", "squares,all", "kept")],
    ],
    ids=lambda nodes: nodes[0].op_type,
)  # fmt: skip
def test_nothing_overflows_between_nodes(between, backend):
    feeds = {"x": X, "yes": np.array(True)}
    proto = model([SQUARES, *between, ROOT], feeds, ["y", "squares"], {"zero": np.float16(0), "flat": i64(-1)})
    y, squares = armlet.load(proto.SerializeToString(), [backend, "ref"], cache=False).run(feeds).values()
    np.testing.assert_array_equal(y, np.abs(X), strict=True)
    np.testing.assert_array_equal(squares, np.float16([np.inf, 1, 4, 9]), strict=True)


@pytest.mark.parametrize("backend", ["ref", "neon"])
@pytest.mark.parametrize(
    "cast", [node("Cast", "squares", "kept", to=TensorProto.FLOAT16), node("CastLike", "squares,x", "kept")]
)
def test_a_cast_rounds(cast, backend):
    (y,) = run(model([SQUARES, cast, ROOT], {"x": X}, ["y"]), {"x": X}, backend)
    np.testing.assert_array_equal(y, np.float16([np.inf, 1, 2, 3]), strict=True)


def test_weights_stay_narrow_in_the_network_and_a_table_in_the_plan():
    table, weights = normal(1000, 8).astype(np.float16), normal(8, 2).astype(np.float16)
    nodes, feeds = [node("Gather", "table,at", "rows"), node("MatMul", "rows,weights", "y")], {"at": i64(7, 900)}
    loaded = armlet.load(model(nodes, feeds, ["y"], {"table": table, "weights": weights}).SerializeToString())
    stored = [x.value for layer in loaded.network().layers for x in layer.inputs if x.value is not None]
    assert [x.dtype for x in stored] == [np.float16] * 2
    assert loaded.weight_bytes < 1.5 * table.nbytes
    np.testing.assert_allclose(loaded.run(feeds)["y"], table[feeds["at"]] @ weights, rtol=2e-3, strict=True)
