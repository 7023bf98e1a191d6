"""The LSTM against its equations, a gate and a sequence at a time."""

import numpy as np
import pytest

from armlet import Quantization, ops
from tests.ops.support import (
    assert_close,
    assert_same,
    decode,
    encode,
    floats,
    on_both_backends,
    quantized,
    run_network,
)

STEPS, BATCH, INPUTS, UNITS = 3, 2, 4, 5


def make_weights(gates, features, width):
    shapes = {"input_weights": (UNITS, INPUTS), "recurrent_weights": (UNITS, width), "bias": (UNITS,)}
    shapes |= {key: (UNITS,) for key in ("peephole", "norm") if key in features}
    weights = {
        key: {g: floats(*shape, seed=ord(g) + len(key)) / 2 for g in gates if (key, g) != ("peephole", "c")}
        for key, shape in shapes.items()
    }
    if "projection" in features:
        weights |= {"projection": floats(width, UNITS) / 2, "projection_bias": floats(width) / 4}
    return weights


def lstm_by_definition(x, hidden, cell, w, cell_clip=np.inf, projection_clip=np.inf, gate_clip=np.inf, squash=np.tanh):
    def gate(g):
        total = row @ w["input_weights"][g].T + hidden @ w["recurrent_weights"][g].T
        total = total + w.get("peephole", {}).get(g, 0) * cell
        if "norm" in w:
            total = (total - total.mean(-1, keepdims=True)) / total.std(-1, keepdims=True) * w["norm"][g]
        total = (total + w["bias"][g]).clip(-gate_clip, gate_clip)
        return squash(total) if g == "c" else 1 / (1 + np.exp(-total))

    outputs = []
    for row in x:  # noqa: B007
        admit = gate("i") if "i" in w["bias"] else 1 - gate("f")
        keep = gate("f") if "f" in w["bias"] else 1 - admit
        cell = (keep * cell + admit * gate("c")).clip(-cell_clip, cell_clip)
        hidden = gate("o") * squash(cell)
        if "projection" in w:
            hidden = (hidden @ w["projection"].T + w["projection_bias"]).clip(-projection_clip, projection_clip)
        outputs.append(hidden)
    return np.stack(outputs), hidden, cell


def stacked(weights):
    return {key: np.concatenate(list(w.values())) if isinstance(w, dict) else w for key, w in weights.items()}


@on_both_backends
@pytest.mark.parametrize(
    ("gates", "features", "clips"),
    [
        ("ifco", (), {}),
        ("ico", (), {"gate_clip": 0.5}),
        ("fco", ("peephole", "norm", "projection"), {"cell_clip": 0.4, "projection_clip": 0.2}),
    ],
)
def test_float(backend, gates, features, clips):
    width = 3 if "projection" in features else UNITS
    weights, coupled = make_weights(gates, features, width), {"ifco": "", "ico": "forget", "fco": "input"}[gates]
    arrays = floats(STEPS, BATCH, INPUTS), floats(BATCH, width), floats(BATCH, UNITS, seed=1)

    def build(net, x, hidden, cell):
        return net.lstm(x, hidden=hidden, cell=cell, coupled=coupled, **stacked(weights), **clips)

    expected = lstm_by_definition(*arrays, weights, **clips)
    for result, wanted in zip(run_network(backend, build, *arrays), expected, strict=True):
        assert_close(result, wanted)


@on_both_backends
def test_reversed_sequences_of_different_lengths_batch_first(backend):
    weights, x, lengths = make_weights("ifco", (), UNITS), floats(BATCH, STEPS, INPUTS), [2, 3]
    options = {"reverse": True, "batch_first": True, "cell_activation": "relu", "output_activation": "relu"}
    sequence, hidden, cell = run_network(
        backend, lambda n, x: n.lstm(x, lengths=lengths, **stacked(weights), **options), x
    )
    for i, length in enumerate(lengths):
        zeros = np.zeros(UNITS)
        expected = lstm_by_definition(x[i, :length][::-1], zeros, zeros, weights, squash=lambda v: v.clip(0))
        assert_close(sequence[i], np.pad(expected[0][::-1], [(0, STEPS - length), (0, 0)]))
        assert_close(hidden[i], expected[1])
        assert_close(cell[i], expected[2])


def test_one_step_and_no_steps():
    weights, x, zeros = make_weights("ifco", (), UNITS), floats(1, BATCH, INPUTS), np.zeros((BATCH, UNITS), np.float32)
    output, _, _ = run_network("ref", lambda n, x: n.lstm(x, **stacked(weights)), x[0])
    assert_close(output, lstm_by_definition(x, zeros, zeros, weights)[1])
    sequence, hidden, _ = run_network("ref", lambda n, x: n.lstm(x, **stacked(weights)), x[:0])
    assert sequence.shape == (0, BATCH, UNITS)
    assert_same(hidden, zeros)


@on_both_backends
@pytest.mark.parametrize(
    ("dtype", "gates", "features"),
    [("int8", "ifco", ()), ("uint8", "ifco", ()), ("int8", "fco", ("peephole", "norm", "projection"))],
)
def test_quantised(backend, dtype, gates, features):
    middle, width = (128 if dtype == "uint8" else 0), 3 if "projection" in features else UNITS
    source, state, memory = (
        quantized(dtype, 1 / 50, middle + 3),
        quantized(dtype, 1 / 128, middle),
        quantized("int16", 2**-11),
    )
    weights, x = make_weights(gates, features, width), encode(floats(STEPS, BATCH, INPUTS), source)
    rounded = {}

    def build(net, x):
        rounded.clear()

        def store(key, gate, values, info):
            stored = encode(values, info)
            rounded.setdefault(key, {})[gate] = decode(stored, info)
            return net.constant(stored, quantization=info.quantization)

        operands = {key: [] for key in weights}
        for i, g in enumerate(gates):  # each gate has scales of its own
            matrix, vector = quantized(dtype, 0.012 + 0.002 * i, middle), quantized("int16", (i + 1) * 2**-14)
            bias = quantized("int32", vector.scale / 1024 if "norm" in features else source.scale * matrix.scale)
            infos = {
                "input_weights": matrix,
                "recurrent_weights": matrix,
                "peephole": vector,
                "norm": vector,
                "bias": bias,
            }
            for key in infos.keys() & weights.keys():
                operands[key].append(store(key, g, weights[key][g], infos[key]) if g in weights[key] else None)
        if "projection" in features:
            for key, info in {
                "projection": quantized(dtype, 0.01),
                "projection_bias": quantized("int32", 0.01 / 120),
            }.items():
                operands[key] = store(key, "", weights[key], info)
                rounded[key] = rounded[key][""]
        op = ops.Lstm(coupled="" if "i" in gates else "input", hidden_quantization=Quantization(1 / 120, 2))
        return op.add_to(net, x, net.full((BATCH, width), 0, state), net.full((BATCH, UNITS), 0, memory), **operands)

    results = run_network(backend, build, x, quantization=source.quantization)
    sequence, _, cell = lstm_by_definition(
        decode(x, source), np.zeros((BATCH, width)), np.zeros((BATCH, UNITS)), rounded
    )
    assert np.abs(decode(results[0], state) - sequence).max() < 2 * state.scale  # each step feeds back a rounded state
    assert np.abs(decode(results[2], memory) - cell).max() < 2 * state.scale
    for result, reference in zip(results, run_network("ref", build, x, quantization=source.quantization), strict=True):
        assert_same(result, reference)
