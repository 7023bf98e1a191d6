"""Subgraphs, and the state that passes through them."""

import itertools

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import armlet
from armlet.errors import LimitError, ModelError, UnsupportedError
from armlet.options import Limits
from tests.importers.tflite.cases import CASES
from tests.importers.tflite.oracle import assert_matches_litert
from tests.importers.tflite.writer import Constant, Input, Output, Writer

each_backend = pytest.mark.parametrize("backends", [["ref"], ["neon", "ref"]], ids=["ref", "neon"])
BUILTIN = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
PAIR = np.float32([1, 2])


def pair():
    return Output(shape=(2,))


def apply(graph, name, /, *inputs, output=None, **options):
    return graph.operator(name, inputs, [output or pair()], **options)[0]


def handle(graph, name="total"):
    return apply(graph, "VAR_HANDLE", output=Output("resource"), container="", shared_name=name)


def accumulate(graph, variable, x):
    total = apply(graph, "ADD", apply(graph, "READ_VARIABLE", variable), x)
    graph.operator("ASSIGN_VARIABLE", [variable, total], [])
    return total


def with_initializer():
    model = Writer()
    init = model.subgraph()
    start = apply(init, "FILL", [2], np.float32(10))
    init.operator("ASSIGN_VARIABLE", [handle(init), start], [])
    model.main.operator("CALL_ONCE", [], [], init_subgraph_index=init.index)
    return model


def add_loop(model, count, carried, step):
    """Add `while i < count: carried = step(body, *carried)`, and give the final values."""

    def inputs():
        like = [
            Input(PAIR, fields={"type": 13, "shape": []}) if x.dtype == "resource" else Input(PAIR) for x in carried
        ]
        return [Input(np.int32(0)), Input(np.int32(0)), *like]

    i, limit, *_ = arguments = inputs()
    condition = model.subgraph(*arguments)
    condition.outputs = [apply(condition, "LESS", i, limit, output=Output(bool))]
    i, limit, *values = arguments = inputs()
    body = model.subgraph(*arguments)
    body.outputs = [apply(body, "ADD", i, 1, output=Output(np.int32)), limit, *step(body, i, *values)]
    results = [Output(np.int32), Output(np.int32), *(Output(x.dtype, shape=x.shape) for x in carried)]
    indices = {"cond_subgraph_index": condition.index, "body_subgraph_index": body.index}
    return model.main.operator("WHILE", [0, count, *carried], results, **indices)[2:]


def doubling_loop(count):
    model = Writer()
    model.main.outputs = add_loop(model, count, [Input(PAIR, name="x")], lambda body, i, x: [apply(body, "ADD", x, x)])
    return model.to_bytes()


def branching_model():
    model = with_initializer()
    x, y = Input(PAIR), Input(PAIR)
    adds, leaves = model.subgraph(x), model.subgraph(y)
    adds.outputs, leaves.outputs = [accumulate(adds, handle(adds), x)], [apply(leaves, "NEG", y)]
    indices = {"then_subgraph_index": adds.index, "else_subgraph_index": leaves.index}
    result = apply(model.main, "IF", Input([True], name="add"), Input(PAIR, name="x"), **indices)
    model.main.outputs = [result, apply(model.main, "READ_VARIABLE", handle(model.main))]
    return model.to_bytes()


@each_backend
def test_a_variable_persists_until_it_is_reset(backends):
    model = with_initializer()
    model.main.outputs = [accumulate(model.main, handle(model.main), Input(PAIR))]
    assert_matches_litert(model.to_bytes(), [model.main.feed] * 3, backends)
    loaded = armlet.load(model.to_bytes(), backends=backends)
    totals = [next(iter(loaded.run(PAIR).values())).tolist() for _ in range(2)]
    loaded.reset_state()
    assert [*totals, next(iter(loaded.run(PAIR).values())).tolist()] == [[11, 12], [12, 14], [11, 12]]


@each_backend
def test_a_variable_may_hold_the_input_itself(backends):
    model = with_initializer()
    variable = handle(model.main)
    model.main.outputs = [apply(model.main, "READ_VARIABLE", variable)]
    model.main.operator("ASSIGN_VARIABLE", [variable, Input(PAIR, name="x")], [])
    loaded, x = armlet.load(model.to_bytes(), backends=backends), PAIR.copy()
    assert next(iter(loaded.run(x).values())).tolist() == [10, 10]
    x[:] = 7
    assert next(iter(loaded.run(x).values())).tolist() == [1, 2]


def test_recurrent_state_is_reset_to_the_zero_point():
    data, feed = next(case for case in CASES if str(case) == "LSTM-int8").model()
    model = armlet.load(data, backends=["ref"])
    first, second = (next(iter(model.run(feed).values())) for _ in range(2))
    model.reset_state()
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(next(iter(model.run(feed).values())), first)


@each_backend
def test_only_the_branch_that_runs_changes_a_variable(backends):
    feeds = [{"add": np.array([add]), "x": PAIR} for add in (True, False, False, True)]
    assert_matches_litert(branching_model(), feeds, backends)


@each_backend
def test_a_loop_whose_count_is_an_input(backends):
    feeds = [{"count": np.array(count, np.int32), "x": PAIR} for count in (3, 0, 5)]
    assert_matches_litert(doubling_loop(Input(np.int32(0), name="count")), feeds, backends)


def test_a_counted_loop_is_one_segment():
    data, kinds = doubling_loop(4), []
    assert_matches_litert(data, [{"x": PAIR}])
    armlet.load(data, backends=["ref"]).debug(PAIR, lambda layer, outputs: kinds.append(layer.op.kind))
    assert kinds == ["add"] * 4


def test_a_long_counted_loop():
    model = Writer()
    model.main.outputs = add_loop(model, 1100, [Input(PAIR)], lambda body, i, x: [apply(body, "ADD", x, np.float32(1))])
    assert_matches_litert(model.to_bytes(), [model.main.feed])


@pytest.mark.parametrize("by_pieces", [True, False])
def test_a_loop_that_writes_a_list_as_keras_does_is_one_program(by_pieces):
    steps, model, rows = 700, Writer(), np.random.default_rng(0).normal(size=(700, 2)).astype(np.float32)
    specs = [np.int32(0), np.zeros_like(rows), PAIR, rows]
    i, *_ = arguments = [Input(x) for x in specs]
    condition = model.subgraph(*arguments)
    condition.outputs = [apply(condition, "LESS", i, steps, output=Output(bool))]
    i, written, state, given = arguments = [Input(x) for x in specs]
    body, whole, some = model.subgraph(*arguments), Output(shape=rows.shape), (1, 2)

    def place(index, rest):
        first = apply(body, "RESHAPE", index, np.int32([1]), output=Output(np.int32, shape=(1,)))
        return apply(body, "CONCATENATION", first, np.int32([rest]), output=Output(np.int32, shape=(2,)))

    state = apply(body, "TANH", apply(body, "ADD", state, apply(body, "GATHER", given, i)))
    item = apply(body, "RESHAPE", state, np.int32(some), output=Output(shape=some))
    following = apply(body, "ADD", i, 1, output=Output(np.int32))
    if by_pieces:
        before = apply(body, "SLICE", written, np.int32([0, 0]), place(i, -1), output=Output(shape=some))
        after = apply(body, "SLICE", written, place(following, 0), np.int32([-1, -1]), output=Output(shape=some))
        written = apply(body, "CONCATENATION", before, item, after, output=whole)
    else:
        written = apply(body, "DYNAMIC_UPDATE_SLICE", written, item, place(i, 0), output=whole)
    body.outputs = [following, written, state, given]
    results = [Output(x.dtype, shape=x.shape) for x in specs]
    indices = {"cond_subgraph_index": condition.index, "body_subgraph_index": body.index}
    model.main.outputs = model.main.operator("WHILE", [*specs[:3], Input(rows)], results, **indices)[1:2]
    loaded = armlet.load(model.to_bytes(), ["neon"])
    _, *states = itertools.accumulate(rows, lambda state, row: np.tanh(state + row), initial=PAIR)
    np.testing.assert_allclose(*loaded.run(rows).values(), states, atol=1e-5)
    (plan,) = loaded.plans
    assert len(plan.workloads[0].program.phases) < 30


def test_a_loop_whose_shapes_depend_on_data():
    def append_large_values(body, i, x):
        large = apply(
            body, "WHERE", apply(body, "GREATER", x, np.float32(1), output=Output(bool)), output=Output(np.int64)
        )
        return [apply(body, "CONCATENATION", x, apply(body, "GATHER_ND", x, large), axis=0)]

    model = Writer()
    model.main.outputs = add_loop(model, 2, [Input(PAIR)], append_large_values)
    (result,) = armlet.load(model.to_bytes(), backends=["ref"]).run(PAIR).values()
    assert result.tolist() == [1, 2, 2, 2, 2]


@pytest.mark.parametrize("count", [3, Input(np.int32(3))], ids=["unrolled", "looped"])
def test_a_loop_updates_a_variable_through_a_handle_that_it_carries(count):
    model = with_initializer()
    carried = [handle(model.main), Input(PAIR)]
    variable, x = add_loop(model, count, carried, lambda body, i, v, x: [v, accumulate(body, v, x)])
    model.main.outputs = [x, apply(model.main, "READ_VARIABLE", variable)]
    loaded = armlet.load(model.to_bytes(), backends=["ref"])
    for want in ([44, 48], [180, 200]):
        assert [x.tolist() for x in loaded.run(model.main.feed).values()] == [want, want]


@each_backend
@pytest.mark.parametrize("count", [3, Input(np.int32(3))], ids=["unrolled", "looped"])
def test_a_loop_may_swap_its_values(count, backends):
    """LiteRT overwrites the first with the second before it reads it, and ends with the second twice."""
    model = Writer()
    model.main.outputs = add_loop(model, count, [Input(PAIR), Input(-PAIR)], lambda body, i, a, b: [b, a])
    results = armlet.load(model.to_bytes(), backends=backends).run(model.main.feed)
    assert [x.tolist() for x in results.values()] == [[-1, -2], [1, 2]]


@each_backend
def test_a_case_runs_the_last_branch_for_an_index_out_of_range(backends):
    model = Writer()
    for name in ("NEG", "SQUARE", "EXP"):
        branch = model.subgraph(x := Input(PAIR))
        branch.outputs = [apply(branch, name, x)]
    index, x = Input(np.int32(0), name="index"), Input(PAIR, name="x")
    model.main.outputs = [apply(model.main, "STABLEHLO_CASE", index, x, branch_subgraph_indices=[2, 3, 1])]
    feeds = [{"index": np.array(index, np.int32), "x": PAIR} for index in (0, 1, 2, -2, 3)]
    assert_matches_litert(model.to_bytes(), feeds, backends, BUILTIN)


@pytest.mark.parametrize("name", ["IF", "STABLEHLO_COMPOSITE"])
def test_a_subgraph_reads_its_arguments_in_its_own_quantisation(name):
    model = Writer()
    inner = model.subgraph(taken := Input(np.int8([1, 2]), (0.5, 1)))
    inner.outputs = [apply(inner, "DEQUANTIZE", taken)]
    x = Input(np.int8([4, 9]), (0.1, 0))
    if name == "IF":
        y = apply(model.main, name, Input([True]), x, then_subgraph_index=1, else_subgraph_index=1)
    else:
        y = apply(model.main, name, x, name="example", composite_attributes=[0], decomposition_subgraph_index=1)
    model.main.outputs = [y]
    (result,) = armlet.load(model.to_bytes(), backends=["ref"]).run(model.main.feed).values()
    assert result.tolist() == [1.5, 4]
    assert_matches_litert(model.to_bytes(), [model.main.feed], kernels=BUILTIN)


def test_an_endless_loop_stops_at_the_limit():
    model = armlet.load(doubling_loop(Input(np.int32(0), name="count")), backends=["ref"], limits=Limits(loop_trips=9))
    with pytest.raises(LimitError, match="loop_trips"):
        model.run({"count": np.array(2**30, np.int32), "x": PAIR})


def nested_composites(depth, recursive=False):
    model = Writer()
    graph, x = model.main, Input(PAIR)
    for _ in range(depth):
        argument = Input(PAIR)
        inner = model.subgraph(argument)
        options = {"name": "odml.example", "decomposition_subgraph_index": inner.index}
        graph.outputs = graph.operator("STABLEHLO_COMPOSITE", [x], [pair()], **options)
        graph, x = inner, argument
    last = ("STABLEHLO_COMPOSITE", {"decomposition_subgraph_index": 1}) if recursive else ("NEG", {})
    graph.outputs = graph.operator(last[0], [x], [pair()], **last[1])
    return model.to_bytes()


def test_a_composite_runs_its_decomposition():
    (result,) = armlet.load(nested_composites(2), backends=["ref"]).run(PAIR).values()
    assert result.tolist() == [-1, -2]


def test_the_attention_composite_becomes_one_kernel():
    """Its decomposition, as ai-edge-torch writes it: two heads share each key, and the mask is added."""
    random, model = np.random.default_rng(0), Writer()
    shapes = {"query": (1, 3, 4, 8), "key": (1, 5, 2, 8), "value": (1, 5, 2, 8), "mask": (1, 1, 3, 5)}
    feed = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    query, key, value, mask = arguments = [Input(x) for x in feed.values()]
    inner = model.subgraph(*arguments)

    def step(name, *inputs, **options):
        return apply(inner, name, *inputs, output=Output(), **options)

    def turned(x):
        return step("TRANSPOSE", x, Constant(np.int32([0, 2, 1, 3])))

    def repeated(x):
        apart = step("RESHAPE", turned(x), Constant(np.int32([1, 2, 1, 5, 8])))
        wide = step("BROADCAST_TO", apart, Constant(np.int32([1, 2, 2, 5, 8])))
        return step("RESHAPE", wide, Constant(np.int32([1, 4, 5, 8])))

    scores = step("BATCH_MATMUL", step("MUL", turned(query), Constant(np.float32(0.35))), repeated(key), adj_y=True)
    weights = step("SOFTMAX", step("ADD", scores, mask), beta=1.0)
    inner.outputs = [turned(step("BATCH_MATMUL", weights, repeated(value)))]
    options = {"name": "odml.scaled_dot_product_attention", "decomposition_subgraph_index": inner.index}
    given = [Input(x, name=name) for name, x in feed.items()]
    model.main.outputs = model.main.operator("STABLEHLO_COMPOSITE", given, [Output(shape=(1, 3, 4, 8))], **options)
    fused = armlet.load(model.to_bytes())
    assert [event.name for event in fused.profile(feed)] == ["Attend"]
    (wanted,) = armlet.load(model.to_bytes(), ["ref"], optimize=False).run(feed).values()
    np.testing.assert_allclose(*fused.run(feed).values(), wanted, atol=1e-5)


def test_subgraphs_may_not_recur_or_nest_without_bound():
    with pytest.raises(ModelError, match="do not call themselves"):
        armlet.load(nested_composites(2, recursive=True), backends=["ref"])
    with pytest.raises(LimitError, match="nesting"):
        armlet.load(nested_composites(400), backends=["ref"])


def test_a_variable_that_nothing_sets_is_refused():
    model = Writer()
    model.main.outputs = [apply(model.main, "READ_VARIABLE", handle(model.main))]
    with pytest.raises(ModelError, match="to be given a value"):
        armlet.load(model.to_bytes(), backends=["ref"])


def test_a_variable_may_be_known_by_a_constant_number():
    model = Writer()
    for number in (4, 5):
        model.main.operator("ASSIGN_VARIABLE", [[number], Input(PAIR * number)], [])
    model.main.outputs = [accumulate(model.main, [4], PAIR), apply(model.main, "READ_VARIABLE", [5])]
    assert_matches_litert(model.to_bytes(), [model.main.feed], kernels=BUILTIN)


def test_a_handle_that_is_computed_is_refused():
    model = Writer()
    model.main.outputs = [apply(model.main, "READ_VARIABLE", Input(np.int32([0])))]
    with pytest.raises(UnsupportedError, match="which variable"):
        armlet.load(model.to_bytes(), backends=["ref"])
