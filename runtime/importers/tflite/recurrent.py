"""LSTMs, plain recurrent layers and SVDF, whose state lives in variable tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from armlet import ops
from armlet.errors import UnsupportedError, expect
from armlet.graph import Tensor
from armlet.importers.tflite import products
from armlet.importers.tflite.indexing import matrix_diag
from armlet.importers.tflite.table import activate, choice, converts, require_rank
from armlet.ops.dense import Activation
from armlet.ops.recurrent import Lstm
from armlet.tensor import Quantization, TensorInfo
from armlet.tracer import Tracer

Inputs = Sequence[Tensor | None]

_CELL_ACTIVATIONS = (
    Activation("linear"),
    Activation("relu"),
    Activation("bounded_relu", 1, -1),
    Activation("relu6"),
    Activation("tanh"),
)
_INTEGER_INTERMEDIATES = 5  # one for each gate, then the hidden values


@dataclass(frozen=True)
class _HybridLstm(Lstm):
    """Float states and gates, with each product's input quantised as it comes."""

    kept_quantized = ("input_weights", "recurrent_weights", "projection")

    asymmetric: bool = False

    def multiply(self, net: Tracer, x: Tensor, matrix: Tensor, bias: Tensor | None, like: TensorInfo | None) -> Tensor:
        return products.matmul(net, x, matrix, bias, self.asymmetric)


def _required(inputs: Inputs, *positions: int) -> list[Tensor]:
    missing = [position for position in positions if inputs[position] is None]
    expect(not missing, f"tensors for inputs {missing}", "none")
    return [x for position in positions if (x := inputs[position])]


def _run_lstm(
    net: Tracer,
    x: Tensor,
    weights: Inputs,
    states: Sequence[Tensor],
    norm: Inputs,
    activation: int,
    asymmetric: bool,
    **fields: Any,
) -> list[Tensor]:
    """`weights` are TFLite's seventeen: four input, four recurrent, three peephole, four biases, and a projection's."""
    require_rank(x, "an input", 2, 3)
    _required(weights, 1, 2, 3, 5, 6, 7)
    first_gate = int(weights[0] is None)
    hybrid = products.is_hybrid(x, *_required(weights, 3))
    if hybrid:
        weights = [products.signed_weights(net, w, 0) if w and w.quantization else w for w in weights]
    # The integer kernel has only tanh, whatever the file says.
    curve = Activation("tanh") if x.quantization else choice("activation", activation, _CELL_ACTIVATIONS)
    fields.update(coupled="input" * first_gate, cell_activation=curve, output_activation=curve)
    op = _HybridLstm(asymmetric=asymmetric, **fields) if hybrid else Lstm(**fields)
    batch = x.shape[int(x.rank == 3 and not op.batch_first)]
    hidden, cell = (net.reshape(state, (batch, -1)) for state in states)
    outputs = op.add_to(
        net,
        x,
        hidden,
        cell,
        list(weights[first_gate:4]),
        list(weights[4 + first_gate : 8]),
        peephole=list(weights[8 + first_gate : 11]),
        bias=list(weights[11 + first_gate : 15]),
        projection=weights[15],
        projection_bias=weights[16] if weights[15] else None,
        norm=list(norm[first_gate:]),
    )
    return [outputs[0], *(net.reshape(new, old.shape) for new, old in zip(outputs[1:], states, strict=True))]


@converts("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", updates=(18, 19))
def lstm(
    net: Tracer,
    x: Tensor,
    *rest: Tensor | None,
    fused_activation_function: int = 0,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = False,
    asymmetric_quantize_inputs: bool = False,
    diagonal_recurrent_tensors: bool = False,
    intermediates: Sequence[Sequence[float]] = (),
) -> list[Tensor]:
    inputs = [x, *rest]
    expect(len(inputs) in (20, 24), "20 or 24 inputs", len(inputs))
    if diagonal_recurrent_tensors:
        inputs[5:9] = [matrix_diag(net, w) if w and w.rank == 1 else w for w in inputs[5:9]]
    fields: dict[str, Any] = {"cell_clip": cell_clip, "projection_clip": proj_clip, "batch_first": not time_major}
    if x.quantization and len(intermediates) > _INTEGER_INTERMEDIATES:
        raise UnsupportedError("armlet lacks the integer LSTM with 8-bit gates")
    if x.quantization and len(intermediates) == _INTEGER_INTERMEDIATES:
        if any(inputs[20:]):
            fields["gate_scales"] = tuple(scale for scale, _ in intermediates[inputs[1] is None : 4])
        if inputs[16]:
            fields["hidden_quantization"] = Quantization(intermediates[4][0], intermediates[4][1])
    states = _required(inputs, 18, 19)
    return _run_lstm(
        net, x, inputs[1:18], states, inputs[20:], fused_activation_function, asymmetric_quantize_inputs, **fields
    )


def _with_auxiliary(
    net: Tracer, x: Tensor, auxiliary: Tensor | None, weights: Inputs, extra: Inputs, backward: bool
) -> tuple[Tensor, list[Tensor | None]]:
    """One direction's input and input weights. An auxiliary input with no weights is the backward direction's own."""
    if auxiliary is None or not any(w and w.info.size for w in extra):
        return auxiliary if backward and auxiliary and auxiliary.info.size else x, list(weights)
    joined = [w and e and net.concat([net.real(w), net.real(e)], -1) for w, e in zip(weights, extra, strict=True)]
    if any(w and w.quantization for w in weights):
        raise UnsupportedError("armlet lacks an auxiliary input with quantised weights")
    return net.concat([x, auxiliary], -1), joined


def _both_directions(net: Tracer, forward: list[Tensor], backward: list[Tensor], merge: bool) -> list[Tensor]:
    sequences = [forward[0], backward[0]]
    return [*([net.concat(sequences, -1)] if merge else sequences), *forward[1:], *backward[1:]]


@converts("BIDIRECTIONAL_SEQUENCE_LSTM", updates=(35, 36, 37, 38))
def bidirectional_lstm(
    net: Tracer,
    x: Tensor,
    *rest: Tensor | None,
    fused_activation_function: int = 0,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    merge_outputs: bool = False,
    time_major: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> list[Tensor]:
    inputs = [x, *rest]
    expect(len(inputs) == 48, "48 inputs", len(inputs))
    fields: dict[str, Any] = {"cell_clip": cell_clip, "projection_clip": proj_clip, "batch_first": not time_major}

    def direction(backward: bool) -> list[Tensor]:
        weights, extra = inputs[1 + 17 * backward :][:17], inputs[40 + 4 * backward :][:4]
        sequence, weights[:4] = _with_auxiliary(net, x, inputs[39], weights[:4], extra, backward)
        states = _required(inputs, 35 + 2 * backward, 36 + 2 * backward)
        options = fused_activation_function, asymmetric_quantize_inputs
        return _run_lstm(net, sequence, weights, states, (), *options, reverse=backward, **fields)

    return _both_directions(net, direction(False), direction(True), merge_outputs)


def _run_rnn(
    net: Tracer, x: Tensor, tensors: Inputs, activation: int, asymmetric: bool, time_major: bool, backward: bool = False
) -> list[Tensor]:
    """Each step's state is activation(weights @ x + recurrent @ state + bias)."""
    weights, recurrent, bias, state = _required(tensors, 0, 1, 2, 3)
    require_rank(x, "an input", 2, 3)
    expect(x.dtype.kind == "f", "a float input", x.info)
    steps, time = (x, int(not time_major)) if x.rank == 3 else (net.expand_dims(x, [0]), 0)
    inputs = products.matmul(net, steps, products.transposed(net, weights), bias, asymmetric)
    shape = (inputs.shape[1 - time], inputs.shape[2])
    expect(state.shape == shape and recurrent.shape == (shape[1],) * 2, f"a state of shape {shape}", state.info)
    matrix, outputs = products.transposed(net, recurrent), []
    order = range(steps.shape[time])[:: -1 if backward else 1]
    for t in order:
        total = net.add(net.along(inputs, time, t), products.matmul(net, state, matrix, None, asymmetric))
        state = activate(net, total, activation)
        outputs.append(state)
    sequence = net.stack(outputs[:: order.step], time) if outputs else inputs
    return [net.reshape(sequence, (*x.shape[:-1], shape[1])), state]


@converts("RNN UNIDIRECTIONAL_SEQUENCE_RNN", updates=(4,))
def rnn(
    net: Tracer,
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    bias: Tensor,
    state: Tensor,
    *,
    time_major: bool = False,
    fused_activation_function: int = 0,
    asymmetric_quantize_inputs: bool = False,
) -> list[Tensor]:
    tensors = weights, recurrent, bias, state
    return _run_rnn(net, x, tensors, fused_activation_function, asymmetric_quantize_inputs, time_major)


@converts("BIDIRECTIONAL_SEQUENCE_RNN", updates=(4, 8))
def bidirectional_rnn(
    net: Tracer,
    x: Tensor,
    *rest: Tensor | None,
    time_major: bool = False,
    fused_activation_function: int = 0,
    merge_outputs: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> list[Tensor]:
    inputs = [x, *rest]
    expect(len(inputs) == 12, "12 inputs", len(inputs))

    def direction(backward: bool) -> list[Tensor]:
        tensors = inputs[1 + 4 * backward :][:4]
        sequence, tensors[:1] = _with_auxiliary(net, x, inputs[9], tensors[:1], [inputs[10 + backward]], backward)
        options = fused_activation_function, asymmetric_quantize_inputs, time_major
        return _run_rnn(net, sequence, tensors, *options, backward)

    return _both_directions(net, direction(False), direction(True), merge_outputs)


@converts("SVDF", updates=(4,))
def svdf(
    net: Tracer,
    x: Tensor,
    feature_weights: Tensor,
    time_weights: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    rank: int = 0,
    fused_activation_function: int = 0,
    asymmetric_quantize_inputs: bool = False,
) -> list[Tensor]:
    """Each filter remembers its latest responses. A unit weighs the memories of its `rank` filters."""
    (state,) = _required([state], 0)
    for what, tensor in (("an input", x), ("feature weights", feature_weights), ("time weights", time_weights)):
        require_rank(tensor, what, 2)
    batch, (filters, memory) = x.shape[0], time_weights.shape
    expect(rank > 0 and filters and filters % rank == 0, f"a rank that divides {filters} filters", rank)
    matrix = products.transposed(net, feature_weights)
    newest = products.matmul(net, x, matrix, None, asymmetric_quantize_inputs, state.info)
    older = net.along(net.reshape(state, (batch, filters, memory)), 2, slice(1, None))
    memories = net.concat([older, net.expand_dims(newest, [2])], 2)
    if products.is_hybrid(x, time_weights):  # LiteRT keeps only the feature weights in integers
        time_weights = net.dequantize(products.signed_weights(net, time_weights, 0))
    units = filters // rank
    kernels = net.reshape(time_weights, (units, 1, rank * memory))
    operands = products.operands(net, net.reshape(memories, (batch, 1, filters * memory)), kernels, bias)
    y = net.reshape(net.layer(ops.Conv(groups=units), *operands, like=net.like[0]), (batch, units))
    # The integer kernel only saturates.
    return [y if x.quantization else activate(net, y, fused_activation_function), net.reshape(memories, state.shape)]
