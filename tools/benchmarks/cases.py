"""What the operator benchmark runs: each kernel's work, as armlet, NumPy and ONNX spell it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from armlet import Quantization, TensorHandle, TensorInfo, ops
from armlet.backend.registry import evaluate
from armlet.graph import Layer, Tensor
from armlet.graph.descriptor import Op
from armlet.graph.tensor import Shape
from armlet.tools.feeds import random_array

SIZES = {"small": 8, "large": 128}
"""The side of a case's images. Its other extents follow from that."""
_CHANNELS = 64
_SCALE, _WEIGHT_SCALE, _SUM_SCALE = np.float32(1 / 32), np.float32(1 / 128), np.float32(1 / 2)
_ZERO = np.int8(0)


@dataclass(frozen=True)
class Node:
    """An ONNX node. The inputs after the first `variable_inputs` are constants."""

    operator: str
    inputs: Sequence[Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    variable_inputs: int = 1
    outputs: Sequence[str] = ("output",)


@dataclass(frozen=True)
class Case:
    op: Op
    inputs: Sequence[np.ndarray | TensorHandle]
    numpy: Callable[..., Any] | None
    node: Node | None
    like: TensorInfo | None = None


def _noise(shape: Shape, dtype: str = "float32", seed: int = 0) -> np.ndarray:
    return random_array(TensorInfo(shape, dtype), np.random.default_rng(seed))


def _image(side: int, dtype: str = "float32", seed: int = 0) -> np.ndarray:
    return _noise((1, side, side, _CHANNELS), dtype, seed)


def _handle(array: np.ndarray, scale: np.float32 = _SCALE, constant: bool = False) -> TensorHandle:
    return TensorHandle.wrap(array, Quantization(scale) if array.dtype == np.int8 else None, constant)


def _planar(array: np.ndarray) -> np.ndarray:
    """Channels first, the only layout that ONNX has for windows."""
    return np.ascontiguousarray(np.moveaxis(array, -1, 1))


def _unary(op: Op, numpy: Callable[..., Any] | None, operator: str, *constants: Any, **attributes: Any) -> Any:
    def case(side: int) -> Case:
        x = _image(side)
        return Case(op, [x], numpy, Node(operator, [x, *constants], attributes))

    return case


def _arg_max(axis: int, dtype: str, side: int) -> Case:
    x = _image(side, dtype)
    node = Node("ArgMax", [x], {"axis": axis, "keepdims": 0})
    return Case(ops.ArgMinMax("max", axis, "int64"), [x], partial(np.argmax, axis=axis), node)


def _slice(steps: Shape, side: int) -> Case:
    x = _image(side)
    op = ops.StridedSlice((0,) * 4, (0,) * 4, steps, begin_mask=15, end_mask=15)
    index = op.index(x.shape)
    starts, ends = [0 if step > 0 else -1 for step in steps], [step * 2**31 for step in steps]
    return Case(op, [x], lambda x: x[index].copy(), Node("Slice", [x, starts, ends, range(4), steps]))


def _pool(function: str, rank: int, window: int, channels_first: bool, side: int) -> Case:
    x = _image(side) if rank == 2 else _noise((1, max(side // 8, 4), side // 2, side // 2, 32))
    planar = _planar(x)
    leading = (slice(None),) * (2 if channels_first else 1)

    def numpy(x: np.ndarray) -> np.ndarray:
        spans = [[slice(tap, extent - window + tap + 1, 2) for tap in range(window)] for extent in planar.shape[2:]]
        first, *others = (x[leading + index] for index in itertools.product(*spans))
        total = first.copy()
        for tap in others:
            (np.maximum if function == "max" else np.add)(total, tap, out=total)
        return total if function == "max" else total / window**rank

    op = ops.Pool(function, (window,) * rank, (2,) * rank, channels_first=channels_first)
    attributes = {"kernel_shape": op.window, "strides": op.strides}
    node = Node({"max": "MaxPool", "average": "AveragePool", "l2": "LpPool"}[function], [planar], attributes)
    if function == "l2":  # ONNX's leaves out the division by the window's size
        node = Node(node.operator, [planar / np.float32(window ** (rank / 2))], attributes)
        return Case(op, [planar if channels_first else x], lambda x: np.sqrt(numpy(x * x)), node)
    return Case(op, [planar if channels_first else x], numpy, node)


def _product(op: Op, x: np.ndarray, weights: np.ndarray, node: Node, numpy: Callable[..., Any] | None) -> Case:
    """A convolution or matrix product. In int8, the node becomes its QLinear form."""
    inputs = [_handle(x), _handle(weights, _WEIGHT_SCALE, constant=True)]
    if x.dtype != np.int8:
        return Case(op, inputs, numpy, node)
    # ONNX Runtime's fast kernels take unsigned activations.
    unsigned, middle = node.inputs[0].view(np.uint8) ^ 0x80, np.uint8(128)
    operands = [unsigned, _SCALE, middle, node.inputs[1], _WEIGHT_SCALE, _ZERO, _SUM_SCALE, middle]
    like = TensorInfo((), np.int8, Quantization(_SUM_SCALE))
    return Case(op, inputs, None, Node(f"QLinear{node.operator}", operands, node.attributes), like)


def _conv(window: int, groups: int, dtype: str, side: int) -> Case:
    x, weights = _image(side, dtype), _noise((_CHANNELS, window, window, _CHANNELS // groups), dtype, seed=1)
    node = Node("Conv", [_planar(x), _planar(weights)], {"group": groups, "pads": [window // 2] * 4})
    numpy = (lambda x, weights: x.reshape(-1, _CHANNELS) @ weights[:, 0, 0].T) if window == 1 else None
    return _product(ops.Conv(padding="same", groups=groups), x, weights, node, numpy)


def _matmul(one_row: bool, dtype: str, side: int) -> Case:
    x, weights = _noise((1 if one_row else 2 * side, 8 * side), dtype), _noise((8 * side, 8 * side), dtype, seed=1)
    return _product(ops.MatMul(), x, weights, Node("MatMul", [x, weights]), np.matmul)


def _binary(function: str, numpy: Callable[..., Any], broadcast: bool, side: int) -> Case:
    inputs = [_image(side), _noise((_CHANNELS,), seed=1) if broadcast else _image(side, seed=1)]
    return Case(ops.Elementwise(function), inputs, numpy, Node(function.title(), inputs, variable_inputs=2))


def _add_int8(side: int) -> Case:
    a, b = _image(side, "int8"), _image(side, "int8", seed=1)
    node = Node("com.microsoft.QLinearAdd", [a, _SCALE, _ZERO, b, _SCALE, _ZERO, _SCALE, _ZERO], variable_inputs=4)
    return Case(ops.Elementwise("add"), [_handle(a), _handle(b)], None, node)


def _dequantize(side: int) -> Case:
    x = _image(side, "int8")
    return Case(ops.Dequantize(), [_handle(x)], lambda x: x * _SCALE, Node("DequantizeLinear", [x, _SCALE, _ZERO]))


def _concat(side: int) -> Case:
    inputs = [_image(side), _image(side, seed=1)]
    return Case(ops.Concat(-1), inputs, lambda *x: np.concatenate(x, -1), Node("Concat", inputs, {"axis": -1}, 2))


def _broadcast(side: int) -> Case:
    x, shape = _noise((1, side, 1, _CHANNELS)), (1, side, side, _CHANNELS)
    return Case(ops.BroadcastTo(shape), [x], lambda x: np.broadcast_to(x, shape).copy(), Node("Expand", [x, shape]))


def _gather(by_coordinates: bool, side: int) -> Case:
    table = _noise((side * side, _CHANNELS))
    rows = np.random.default_rng(0).integers(0, len(table), (len(table) // 2, 1))
    op = ops.GatherND() if by_coordinates else ops.Gather()
    return Case(op, [table, rows], partial(np.take, axis=0), Node(op.kind, [table, rows], variable_inputs=2))


def _resize(side: int) -> Case:
    x = _image(side // 2)
    positions = np.linspace(0, side // 2 - 1, side)
    low = np.minimum(positions.astype(int), side // 2 - 2)
    indices, weights = np.stack([low, low + 1], 1), np.stack([low + 1 - positions, positions - low], 1).astype("f")

    def numpy(x: np.ndarray) -> np.ndarray:
        x = x[:, low] * weights[:, 0, None, None] + x[:, low + 1] * weights[:, 1, None, None]
        return x[:, :, low] * weights[:, 0, None] + x[:, :, low + 1] * weights[:, 1, None]

    attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    node = Node("Resize", [_planar(x), np.empty(0, "f"), np.array([1, 1, 2, 2], "f")], attributes)
    return Case(ops.Resample((1, 2), (indices, indices), (weights, weights)), [x], numpy, node)


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _normalize(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def _quantize(x: np.ndarray) -> np.ndarray:
    return np.rint(x / _SCALE).clip(-128, 127).astype(np.int8)


def _rfft(side: int) -> Case:
    x = _noise((side, 512))
    node = Node("DFT", [x[..., None], 512, 1], {"onesided": 1})
    return Case(ops.Rfft(), [x], lambda x: np.fft.rfft(x).view(np.float32), node)


def _top_k(side: int) -> Case:
    x = _noise((1, side * side * 2))
    node = Node("TopK", [x, [side]], outputs=("output", "indices"))
    return Case(ops.TopK(side), [x], lambda x: -np.sort(np.partition(-x, side)[:, :side]), node)


def _scatter_elements(side: int) -> Case:
    x = _noise((side * side, _CHANNELS))
    indices = np.argsort(_noise(x.shape, seed=1))[:, : _CHANNELS // 4].copy()
    inputs = [x, indices, _noise(indices.shape, seed=2)]

    def numpy(x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        y = x.copy()
        np.put_along_axis(y, indices, updates, 1)
        return y

    return Case(ops.ScatterElements(1), inputs, numpy, Node("ScatterElements", inputs, {"axis": 1}, variable_inputs=3))


def _sample(side: int) -> Case:
    x, grid = _image(side), np.clip(_noise((1, side, side, 2), seed=1), -1, 1)
    tables = []
    for position in np.moveaxis((grid[0, ..., ::-1] + 1) * np.float32((side - 1) / 2), -1, 0):
        cell, fraction = position.astype(np.int64), position % 1
        tables += [np.stack([cell, cell + 1]), np.stack([1 - fraction, fraction])]
    node = Node("GridSample", [np.moveaxis(x, -1, 1).copy(), grid], {"align_corners": 1}, variable_inputs=2)
    return Case(ops.Sample(), [x[0], *tables], None, node)


def _scatter(side: int) -> Case:
    x, rows = _noise((side * side, _CHANNELS)), np.arange(0, side * side, 3)[::-1, None].copy()
    inputs = [x, rows, _noise((len(rows), _CHANNELS), seed=1)]

    def numpy(x: np.ndarray, rows: np.ndarray, updates: np.ndarray) -> np.ndarray:
        y = x.copy()
        y[rows[:, 0]] = updates
        return y

    return Case(ops.ScatterND(), inputs, numpy, Node("ScatterND", inputs, variable_inputs=3))


def _beside_ref(op: Op, *inputs: np.ndarray) -> Case:
    """ONNX has no such operator, and ref's is the NumPy version."""
    constants = tuple(TensorHandle.wrap(x, constant=True).as_tensor() for x in inputs)
    layer = Layer(op, constants, tuple(map(Tensor, op.output_infos([x.info for x in constants]))), op.kind)
    return Case(op, inputs, lambda *_: evaluate(layer)[0], None)


def _detection(side: int) -> Case:
    count = 16 * side
    op = ops.DetectionPostProcess(max_detections=10, num_classes=90, score_threshold=0.3)
    return _beside_ref(op, _noise((1, count, 4)), _noise((1, count, 91), seed=1), np.abs(_noise((count, 4), seed=2)))


def _survivors(side: int) -> Case:
    count = 16 * side
    return _beside_ref(ops.Survivors(100, 0.5, 0.5), _noise((1, count, 4)), _noise((1, 4, count), seed=1))


def _select_boxes(side: int) -> Case:
    settings = (np.array(x, np.float32) for x in (0.5, 0.5, 0))
    return _beside_ref(ops.SelectBoxes(100), _noise((16 * side, 4)), _noise((16 * side,), seed=1), *settings)


def _coordinates(side: int) -> Case:
    mask = _image(side)[0] > 0.9
    return Case(ops.Coordinates(int(mask.sum())), [mask], np.argwhere, None)


def _attention(side: int) -> Case:
    return _beside_ref(ops.Attention(0.125), *(_noise((1, 6, 4 * side, _CHANNELS), seed=seed) for seed in range(3)))


def _on_blocks(gathers: bool, side: int) -> Case:
    rows, blocks = 8 * side, side // 4
    matrix = _noise((rows, blocks, 16), "uint8"), _noise((rows, blocks)) / 64
    x = np.arange(0, rows, 8) if gathers else _noise((1, 32 * blocks))
    case = _beside_ref(ops.BlockGather() if gathers else ops.BlockMatMul(), x, *matrix)
    return replace(case, inputs=[x, *(TensorHandle.wrap(part, constant=True) for part in matrix)])


def _window(updates: bool, side: int) -> Case:
    x, start, half = _image(side), np.array(1), (1, side // 2, side, _CHANNELS)
    if updates:
        return _beside_ref(ops.UpdateSlice((1,)), x, _noise(half), start)
    return Case(ops.DynamicSlice((1,), half), [x, start], lambda x, at: x[:, at : at + half[1]].copy(), None)


_TYPES = ("float32", "int8")
_PADS = ((0, 0), (1, 1), (1, 1), (0, 0))
_ORDER = (0, 3, 1, 2)

CASES: dict[str, Callable[[int], Case]] = {
    "rank": lambda side: Case(ops.Rank(), [_image(side)], lambda x: np.array(x.ndim), None),
    "shape": _unary(ops.Shape("int64"), lambda x: np.array(x.shape), "Shape"),
    **{
        f"argmax {name} {dtype}": partial(_arg_max, axis, dtype)
        for name, axis in (("inner", -1), ("outer", 1))
        for dtype in ("float32", "uint8")
    },
    "slice strided rows": partial(_slice, (1, 2, 2, 1)),
    "slice strided inner": partial(_slice, (1, 1, 1, 2)),
    "slice reversed rows": partial(_slice, (1, -1, -1, 1)),
    "slice reversed inner": partial(_slice, (1, 1, 1, -1)),
    **{
        f"pool3d {function} {layout}": partial(_pool, function, 3, window, layout == "NCDHW")
        for function, window in (("max", 2), ("average", 3), ("l2", 2))
        for layout in ("NDHWC", "NCDHW")
    },
    **{f"pool2d {function}": partial(_pool, function, 2, 3, False) for function in ("max", "average")},
    **{
        f"conv {name} {dtype}": partial(_conv, window, groups, dtype)
        for name, window, groups in (("1x1", 1, 1), ("3x3", 3, 1), ("depthwise", 3, _CHANNELS))
        for dtype in _TYPES
    },
    **{f"matmul {dtype}": partial(_matmul, False, dtype) for dtype in _TYPES},
    **{f"matmul one row {dtype}": partial(_matmul, True, dtype) for dtype in _TYPES},
    "add": partial(_binary, "add", np.add, False),
    "add int8": _add_int8,
    "mul broadcast": partial(_binary, "mul", np.multiply, True),
    "relu": _unary(ops.Elementwise("relu"), lambda x: np.maximum(x, 0), "Relu"),
    "exp": _unary(ops.Elementwise("exp"), np.exp, "Exp"),
    "tanh": _unary(ops.Elementwise("tanh"), np.tanh, "Tanh"),
    "sigmoid": _unary(ops.Elementwise("sigmoid"), lambda x: 1 / (1 + np.exp(-x)), "Sigmoid"),
    "gelu": _unary(ops.Elementwise("gelu"), None, "Gelu"),
    "cast to float16": _unary(ops.Cast("float16"), lambda x: x.astype(np.float16), "Cast", to=10),
    "quantize": _unary(ops.Quantize("int8", Quantization(_SCALE)), _quantize, "QuantizeLinear", _SCALE, _ZERO),
    "dequantize": _dequantize,
    "reinterpret": lambda side: Case(ops.Reinterpret("int32"), [_image(side)], lambda x: x.view("i").copy(), None),
    "mean outer": _unary(ops.Reduce("mean", (1, 2)), lambda x: x.mean((1, 2)), "ReduceMean", (1, 2)),
    "sum inner": _unary(ops.Reduce("sum", (3,)), lambda x: x.sum(3), "ReduceSum", (3,)),
    "softmax": _unary(ops.Softmax(), _softmax, "Softmax"),
    "normalize": _unary(ops.Normalize(), _normalize, "LayerNormalization", np.ones(_CHANNELS, np.float32)),
    "reshape": _unary(ops.Reshape((-1,)), lambda x: x.flatten(), "Reshape", (-1,)),
    "transpose": _unary(ops.Transpose(_ORDER), lambda x: x.transpose(_ORDER).copy(), "Transpose", perm=_ORDER),
    "pad": _unary(ops.Pad(_PADS), lambda x: np.pad(x, _PADS), "Pad", np.ravel(_PADS, "F")),
    "concat": _concat,
    "broadcast": _broadcast,
    "gather": partial(_gather, False),
    "gather nd": partial(_gather, True),
    "scatter nd": _scatter,
    "scatter elements": _scatter_elements,
    "grid sample": _sample,
    "moving slice": partial(_window, False),
    "update slice": partial(_window, True),
    "coordinates": _coordinates,
    "cumulative sum": _unary(ops.CumSum(1), lambda x: x.cumsum(1), "CumSum", 1),
    "attention": _attention,
    "matmul one row 4-bit": partial(_on_blocks, False),
    "gather 4-bit": partial(_on_blocks, True),
    "top k": _top_k,
    "resize bilinear": _resize,
    "rfft": _rfft,
    "detection post-process": _detection,
    "non-max suppression": _survivors,
    "soft suppression": _select_boxes,
}
