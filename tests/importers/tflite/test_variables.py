"""The drop-in's variables across resizes, signatures and resets. Each script also runs on LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

import armlet.tflite
from tests.importers.tflite.test_control import apply, handle
from tests.importers.tflite.writer import Constant, Input, Output, Writer, variable

OPEN = {"shape_signature": [-1]}


@pytest.fixture(params=["BUILTIN_REF", "AUTO"])
def check(request):
    def check(writer, script, peer_kernels=litert.OpResolverType.AUTO):
        kernels = armlet.tflite.OpResolverType[request.param]
        ours = armlet.tflite.Interpreter(model_content=writer.to_bytes(), experimental_op_resolver_type=kernels)
        peer = litert.Interpreter(model_content=writer.to_bytes(), experimental_op_resolver_type=peer_kernels)
        assert list(script(ours)) == list(script(peer))

    return check


def add_signature(writer, graph, key, compute):
    x = Input(np.ones(2, np.float32), fields=OPEN)
    graph.tensor(x)
    graph.outputs = [compute(graph, x)]
    writer.signature(key, graph, {"x": x}, {"y": graph.outputs[0]})


def call(interpreter, key, *values):
    return interpreter.get_signature_runner(key)(x=np.float32(values))["y"].tolist()


def total_of(graph, x):
    return apply(graph, "SUM", x, [0], output=Output(shape=(1,)), keep_dims=True)


def read(graph, x=None):
    return apply(graph, "READ_VARIABLE", handle(graph), output=Output(shape=(1,)))


def assign(graph, value):
    graph.operator("ASSIGN_VARIABLE", [handle(graph), value], [])
    return value


def add(graph, x):
    return assign(graph, apply(graph, "ADD", read(graph), total_of(graph, x), output=Output(shape=(1,))))


def with_signatures(initial=None, **signatures):
    """As the converter writes them: each starts by calling the one initialiser."""
    writer = Writer()
    graphs = [writer.main, *(writer.subgraph() for _ in range(len(signatures) - 1))]
    if initial is not None:
        assign(init := writer.subgraph(), np.float32(initial))
    for graph, (key, compute) in zip(graphs, signatures.items(), strict=True):
        if initial is not None:
            graph.operator("CALL_ONCE", [], [], init_subgraph_index=init.index)
        add_signature(writer, graph, key, compute)
    return writer


def test_a_resource_variable_outlives_resizes_and_resets(check):
    def script(interpreter):
        for length in (2, 2, 3, 3, 2):
            yield call(interpreter, "add", *[1] * length)
            interpreter.reset_all_variables()

    check(with_signatures([10], add=add), script)


@pytest.mark.parametrize("first", ["add", "set", "get", "other"])
def test_signatures_share_resource_variables(check, first):
    def script(interpreter):
        for step, key in enumerate((first, "add", "get", "set", "other", "add", "other", "get", "add")):
            yield call(interpreter, key, *[step] * (2 + step % 2))

    def set_(graph, x):
        return assign(graph, total_of(graph, x))

    check(with_signatures([10], add=add, set=set_, get=read, other=total_of), script)


def test_a_signature_may_read_what_only_another_sets(check):
    writer = with_signatures(get=read, set=lambda graph, x: assign(graph, total_of(graph, x)))
    check(writer, lambda interpreter: [call(interpreter, key, 3, 4) for key in ("set", "get")])


def test_a_resource_variable_takes_the_shape_of_what_it_is_given(check):
    def whole(graph):
        return apply(graph, "READ_VARIABLE", handle(graph), output=Output())  # LiteRT would keep a declared shape

    def append(graph, x):
        longer = Output(shape=(1,), fields=OPEN)
        return assign(graph, apply(graph, "CONCATENATION", whole(graph), x, output=longer, axis=0))

    def script(interpreter):
        for values in ([1, 2], [3, 4], [5, 6, 7]):
            yield call(interpreter, "append", *values), call(interpreter, "sum", 0, 0)

    writer = with_signatures([10], append=append, sum=lambda graph, x: total_of(graph, whole(graph)))
    check(writer, script, litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)


def recur(graph, x):
    """Adds the inputs' sum to a variable tensor."""
    one = Constant(np.float32([[1]]))
    row = apply(graph, "RESHAPE", total_of(graph, x), [1, 1], output=Output(shape=(1, 1)))
    inputs = row, one, one, np.float32([0]), variable((1, 1))
    return apply(graph, "RNN", *inputs, output=Output(shape=(1, 1)), fused_activation_function=0)


def test_variable_tensors_restart_at_a_resize_and_at_a_reset(check):
    def script(interpreter):
        for step, length in enumerate((2, 2, 2, 3, 3, 2)):
            yield [call(interpreter, key, *[1] * length) for key in ("first", "second")]
            if step == 1:
                interpreter.reset_all_variables()
        for length in (5, 2):  # there and back
            interpreter.resize_tensor_input(0, [length])
        yield call(interpreter, "first", 1, 1)

    check(with_signatures(first=recur, second=recur), script)


def test_the_model_underneath_resets_resource_variables():
    interpreter = armlet.tflite.Interpreter(model_content=with_signatures([10], add=add).to_bytes())
    assert [call(interpreter, "add", 1, 1) for _ in range(2)] == [[12], [14]]
    interpreter.model.reset_state()
    assert call(interpreter, "add", 1, 1) == [12]
