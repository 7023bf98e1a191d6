"""Finding the first layer at which armlet's answer leaves that of another backend or a peer.

Each layer runs alone, on the inputs that the reference gave it, so that no error is inherited from earlier layers.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

import armlet
from armlet.errors import UnsupportedError
from armlet.graph import Graph, Layer, Tensor, numbered
from armlet.graph.tensor import TensorInfo
from armlet.tools.peers import PEERS, Arrays, refusal

Values = dict[Tensor, np.ndarray]

_FLOAT16_TOLERANCE = 1e-2
_DRIFT = 0.1
"""How far one flipped rounding, between float and quantised layers or in float16, may grow by the end of a model."""


@dataclass(frozen=True)
class Difference:
    name: str
    operator: str
    error: float
    allowed: float | None
    """None where rounding may legitimately grow without bound."""
    unit: str
    """Integers differ by "steps". A "relative" error is over the largest value of a layer, or the norm of an output."""

    @property
    def diverges(self) -> bool:
        return self.allowed is not None and self.error > self.allowed


@dataclass(frozen=True)
class Comparison:
    layers: list[Difference]
    outputs: list[Difference]
    """The whole model, with its layers fused."""
    first_divergence: str | None
    only_when_fused: bool


def compare(
    network: Graph,
    feed: Arrays,
    backends: Sequence[str] = ("neon", "ref"),
    against: str = "ref",
    path: str = "",
    threads: int | None = None,
    tolerance: float = 1e-3,
    precision: str = "float32",
) -> Comparison:
    """`against` is a backend, or a peer, which reads the model from `path`. State is as at the first call.

    `precision` is for `backends` alone.
    """
    tolerance = max(tolerance, _FLOAT16_TOLERANCE) if precision == "float16" else tolerance
    network = network.pruned()
    is_peer = against in PEERS
    known: Values = {network.inputs[name]: array for name, array in feed.items()}
    known |= {state.current: state.initial for state in network.states.values()}
    constant_layers, layers = _split_constants(network)
    peer_values = _peer_values(against, path, feed) if is_peer else {}

    def run(part: Sequence[Layer], outputs: Sequence[Tensor]) -> list[np.ndarray]:
        return _run_part([*constant_layers, *part], outputs, known, backends, threads, precision)

    def reference(part: Sequence[Layer], outputs: Sequence[Tensor]) -> list[np.ndarray | None]:
        if is_peer:
            return [peer_values.get(x.info.name) for x in outputs]
        return [*_run_part([*constant_layers, *part], outputs, known, [against], threads, "float32")]

    used = {*network.outputs.values(), *(x for layer in network.layers for x in layer.inputs)}
    differences = []
    for layer in layers:
        outputs = [x for x in layer.outputs if x in used] or layer.outputs
        rounds_alike = not is_peer and all(known[x].dtype.kind != "f" for x in layer.inputs if x in known)
        found = []
        for tensor, got, want in zip(outputs, run([layer], outputs), reference([layer], outputs), strict=True):
            known[tensor] = got if want is None else want
            if want is not None:
                found.append(_layer_difference(layer, got, want, rounds_alike, tolerance))
        differences += sorted(found, key=lambda difference: (difference.diverges, difference.error))[-1:]

    allowed = _allowed_at_end(network, known.values(), is_peer, tolerance)
    if precision == "float16" and allowed:
        allowed = max(allowed, _DRIFT)

    def fused(count: int, outputs: Mapping[str, Tensor]) -> list[Difference]:
        part, tensors = layers[:count], list(outputs.values())
        return [
            Difference(name, "output", _distance(got, want), allowed, "relative")
            for name, got, want in zip(outputs, run(part, tensors), reference(part, tensors), strict=True)
            if want is not None
        ]

    def diverges_by(position: int) -> bool:
        made = {str(i): x for i, x in enumerate(layers[position].outputs) if x in known}
        return any(difference.diverges for difference in fused(position + 1, made))

    at_end = fused(len(layers), network.outputs)
    first = next((difference.name for difference in differences if difference.diverges), None)
    only_when_fused = first is None and bool(layers) and any(difference.diverges for difference in at_end)
    if only_when_fused:
        first = layers[bisect_left(range(len(layers) - 1), True, key=diverges_by)].name
    return Comparison(differences, at_end, first, only_when_fused)


def _peer_values(peer: str, path: str, feed: Arrays) -> Arrays:
    try:
        return PEERS[peer].start(path, 1, every_tensor=True)(feed)
    except Exception as error:  # the peers' errors share no other base
        raise UnsupportedError(f"{peer} cannot run the model layer by layer: {refusal(error)}") from error


def _split_constants(network: Graph) -> tuple[list[Layer], list[Layer]]:
    """The layers that only prepare weights, which must stay constant for whatever reads them, and the others."""
    prepared: set[Tensor] = set()
    constant, others = [], []
    for layer in network.layers:
        if all(x.value is not None or x in prepared for x in layer.inputs):
            prepared.update(layer.outputs)
            constant.append(layer)
        else:
            others.append(layer)
    return constant, others


def _run_part(
    layers: Sequence[Layer],
    outputs: Sequence[Tensor],
    known: Values,
    backends: Sequence[str],
    threads: int | None,
    precision: str,
) -> list[np.ndarray]:
    """Run some layers as a model of their own, on the known values of whatever else they read."""
    layers = Graph({}, numbered(outputs), list(layers)).pruned().layers
    made = {x for layer in layers for x in layer.outputs}
    read = [*(x for layer in layers for x in layer.inputs), *outputs]
    cut = {
        x: Tensor(TensorInfo(known[x].shape, known[x].dtype, x.quantization))
        for x in read
        if x not in made and x.value is None
    }
    part = Graph(
        numbered(cut.values()),
        numbered(cut.get(x, x) for x in outputs),
        [replace(layer, inputs=tuple(cut.get(x, x) for x in layer.inputs)) for layer in layers],
    )
    model = armlet.load(part, backends, threads, precision=precision)
    return list(model.run({str(i): known[x] for i, x in enumerate(cut)}).values())


def _layer_difference(
    layer: Layer, got: np.ndarray, want: np.ndarray, rounds_alike: bool, tolerance: float
) -> Difference:
    gap = float(_gaps(got, want).max(initial=0))
    if want.dtype.kind in "fc":
        largest = float(np.abs(want[np.isfinite(want)]).max(initial=0)) or 1
        allowed = max(tolerance, _FLOAT16_TOLERANCE) if want.dtype == np.float16 else tolerance
        return Difference(layer.name, layer.op.kind, gap / largest, allowed, "relative")
    return Difference(layer.name, layer.op.kind, gap, int(_is_narrow(want) and not rounds_alike), "steps")


def _allowed_at_end(network: Graph, values: Iterable[np.ndarray], is_peer: bool, tolerance: float) -> float | None:
    weights = (x.value for layer in network.layers for x in layer.inputs if x.value is not None)
    arrays = list(values)
    if any(map(_is_narrow, [*arrays, *weights])):
        return None if is_peer else _DRIFT if any(x.dtype.kind == "f" for x in arrays) else 0
    return max(tolerance, _FLOAT16_TOLERANCE) if any(x.dtype == np.float16 for x in arrays) else tolerance


def _is_narrow(array: np.ndarray) -> bool:
    """Whether it is of a type that holds rounded real numbers."""
    return array.dtype.kind in "iu" and array.itemsize <= 2


def _gaps(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """How far apart the elements are. NaN matches only NaN, and another shape or type matches nothing."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return np.array([np.inf])
    differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
    wide = np.result_type(want.dtype, np.float64)
    gaps = np.abs(got[differs].astype(wide) - want[differs].astype(wide))
    return np.maximum(gaps, 1) if want.dtype.kind in "iu" else np.where(np.isnan(gaps), np.inf, gaps)


def _distance(got: np.ndarray, want: np.ndarray) -> float:
    norm = np.linalg.norm(np.abs(want[np.isfinite(want)].astype(np.complex128)))
    return float(np.linalg.norm(_gaps(got, want)) / (norm or 1))
