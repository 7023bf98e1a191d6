"""Subgraphs, sequences and functions."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

import armlet
from armlet.errors import LimitError
from armlet.options import Limits
from tests.importers.onnx.models import assert_agrees, declare, f32, graph, i64, model, node, normal, run

TRIP, GOING = declare("i", np.int64, ()), declare("going", bool, ())


def accumulating_loop(count, condition):
    """Adds the captured x to a total until that reaches a captured constant, and scans the trip numbers."""
    nodes = [node("Add", "total,x", "sum"), node("Less", "sum,bound", "more"), node("Identity", "i", "trip")]
    outputs = [declare("more", bool), declare("sum"), declare("trip", np.int64, ())]
    body = graph(nodes, [TRIP, GOING, declare("total")], outputs)
    constants = {"bound": np.float32(10), "count": np.int64(6), "yes": True, "no": False}
    loop = node("Loop", f"{count},{condition},x", "y,trips", body=body)
    return model([loop], [declare("x", shape=())], ["y", "trips"], constants)


@pytest.mark.parametrize(("count", "condition"), [("count", "yes"), ("", "yes"), ("count", "no"), ("count", "")])
@pytest.mark.parametrize("x", [1, 3])
def test_loop(count, condition, x):
    assert_agrees(accumulating_loop(count, condition), {"x": np.array(x, np.float32)})


def test_a_loop_without_a_condition_obeys_its_bodys_break():
    total, trips = run(accumulating_loop("count", ""), {"x": np.array(3, np.float32)})
    assert (total, trips.tolist()) == (12, [0, 1, 2])


def test_a_missing_condition_takes_the_rank_that_the_body_declares():
    nodes = [node("Identity", "going", "more"), node("Concat", "going,going", "both", axis=0)]
    body = graph(nodes, [TRIP, declare("going", bool, [1])], [declare("more", bool), declare("both", bool)])
    feeds = {"count": np.array(3)}
    assert_agrees(model([node("Loop", "count,", "y", body=body)], feeds, ["y"]), feeds)


def test_no_trips_give_the_type_and_shape_of_an_undeclared_scan_output():
    nodes = [node("Identity", "going", "more"), node("Cast", "x", "whole", to=7)]
    loop = node("Loop", "count,", "y", body=graph(nodes, [TRIP, GOING], ["more", "whole"]))
    feeds = {"count": np.array(0), "x": normal(2, 3)}
    assert_agrees(model([loop], feeds, ["y"]), feeds)


def test_scan_over_an_empty_axis():
    body = graph([node("Cast", "item", "whole", to=7)], [declare("item")], ["whole"])
    scan = node("Scan", "x", "y", body=body, num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1])
    feeds = {"x": normal(2, 0, 3)}
    (y,) = run(model([scan], feeds, ["y"]), feeds)
    assert (y.shape, y.dtype) == ((2, 0, 3), np.int64)


def test_an_endless_loop_meets_the_limit():
    with pytest.raises(LimitError, match="loop_trips"):
        run(accumulating_loop("", "yes"), {"x": np.array(0, np.float32)}, limits=Limits(loop_trips=20))


@pytest.mark.parametrize(("outer", "inner"), [(True, True), (True, False), (False, True)])
def test_nested_branches_capture_from_any_depth(outer, inner):
    def branch(operator, inputs, output):
        return graph([node(operator, inputs, output)], [], [declare(output)])

    nested = node("If", "b", "n", then_branch=branch("Mul", "x,two", "p"), else_branch=branch("Neg", "r", "q"))
    choice = node("If", "a", "y", then_branch=graph([nested], [], [declare("n")]), else_branch=branch("Abs", "x", "e"))
    feeds = {"x": normal(3), "a": np.array(outer), "b": np.array(inner)}
    assert_agrees(model([node("Relu", "x", "r"), choice], feeds, ["y"], {"two": f32(2)}), feeds)


def test_scan_along_other_axes_and_backwards():
    nodes = [node("Mul", "item,weight", "scaled"), node("Add", "state,scaled", "next"), node("Neg", "next", "out")]
    body = graph(nodes, [declare("state"), declare("item")], [declare("next"), declare("out")])
    axes = {"scan_input_axes": [-1], "scan_input_directions": [1], "scan_output_axes": [1]}
    scan = node("Scan", "first,x", "last,all", body=body, num_scan_inputs=1, scan_output_directions=[1], **axes)
    feeds = {"first": normal(3), "x": normal(3, 4), "weight": normal(3, seed=1)}
    assert_agrees(model([scan], feeds, ["last", "all"]), feeds)


def test_sequence_of_uneven_items():
    nodes = [
        node("SplitToSequence", "x,three", "parts", axis=1),
        node("SequenceInsert", "parts,x,one", "more"),
        node("SequenceErase", "more,zero", "fewer"),
        node("SequenceAt", "fewer,at", "item"),
        node("SequenceLength", "fewer", "length"),
        node("ConcatFromSequence", "fewer", "joined", axis=1),
    ]
    feeds = {"x": normal(2, 7), "at": np.array(-1)}
    constants = {"zero": np.int64(0), "one": np.int64(1), "three": np.int64(3)}
    assert_agrees(model(nodes, feeds, ["item", "length", "joined"], constants), feeds)


def test_a_loop_builds_a_sequence():
    before, after = (helper.make_tensor_sequence_value_info(name, 1, None) for name in ("before", "after"))
    nodes = [
        node("Gather", "x,i", "row"),
        node("SequenceInsert", "before,row", "after"),
        node("Identity", "going", "g"),
    ]
    body = graph(nodes, [TRIP, GOING, before], [declare("g", bool), after])
    nodes = [
        node("SequenceEmpty", "", "empty"),
        node("Loop", "count,,empty", "rows", body=body),
        node("ConcatFromSequence", "rows", "y", axis=1, new_axis=1),
    ]
    feeds = {"x": normal(4, 2), "count": np.array(3)}
    assert_agrees(model(nodes, feeds, ["y"]), feeds)


def function(name, nodes, inputs="a", **keywords):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs.split(","), ["b"], nodes, opsets, **keywords)


def test_functions_pass_attributes_defaults_and_omitted_inputs():
    leak = node("LeakyRelu", "a", "leaked")
    leak.attribute.append(AttributeProto(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT))
    default = helper.make_attribute("slope", 0.5)
    functions = [
        function("Inner", [leak, node("Clip", "leaked,low", "b")], "a,low", attribute_protos=[default]),
        function("Outer", [node("local.Inner", "a", "c", slope=0.25), node("local.Inner", "c", "b")]),
    ]
    feeds = {"x": f32(-8, 2)}
    (y,) = run(model([node("local.Outer", "x", "y")], feeds, ["y"], functions=functions), feeds)
    assert y.tolist() == [-1, 2]


def test_a_function_gives_the_declared_output():
    functions = [function("Extents", [node("Shape", "a", "b")])]
    proto = model([node("local.Extents", "x", "y")], {"x": f32(1)}, [declare("y", np.int64, [1])], functions=functions)
    loaded = armlet.load(proto.SerializeToString(), ["ref"])
    assert (loaded.outputs[0].dtype, loaded.run(f32(1))["y"]) == (np.int64, i64(1))


def test_functions_cannot_recurse_or_multiply_without_end():
    def load(functions):
        proto = model([node("local.F0", "x", "y")], {"x": f32(1)}, ["y"], functions=functions)
        armlet.load(proto.SerializeToString(), ["ref"], limits=Limits(layers=500))

    with pytest.raises(LimitError, match="nesting"):
        load([function("F0", [node("local.F0", "a", "b")])])
    doubling = [[node(f"local.F{i + 1}", "a", "c"), node(f"local.F{i + 1}", "c", "b")] for i in range(25)]
    with pytest.raises(LimitError, match="layers"):
        load([function(f"F{i}", nodes) for i, nodes in enumerate([*doubling, [node("Neg", "a", "b")]])])
