"""Checking and converting what a caller passes to a model."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from armlet.errors import InputError, ModelError, OptionError
from armlet.execution.plan import Arrays
from armlet.graph.tensor import Shape, TensorInfo
from armlet.host.memory import contiguous, is_broadcast
from armlet.options import Limits

Shapes = Mapping[str, Iterable[int | str | None] | None]


def resized(infos: Sequence[TensorInfo], shapes: Shapes | None) -> list[TensorInfo]:
    """A model's inputs, with the shapes that the user asked for."""
    names = [info.name for info in infos]
    if shapes is not None and not (isinstance(shapes, Mapping) and shapes.keys() <= set(names)):
        raise OptionError(f"expected shapes to be a dict with keys among the inputs {names}, got {shapes!r}")
    try:
        return [x.replace(shape=shapes[x.name]) if shapes and x.name in shapes else x for x in infos]
    except ModelError as error:
        raise OptionError(f"shapes: {error}") from error


def open_extents(info: TensorInfo, shape: Shape) -> tuple[int | None, ...]:
    """A declared shape that takes this one and as many others as can be. An axis with a scale for each cell stays."""
    scaled = info.quantization.axis if info.quantization else None
    return tuple(n if axis == scaled else None for axis, n in enumerate(shape))


def accept_inputs(given: Any, infos: Sequence[TensorInfo], limits: Limits) -> Arrays:
    """Contiguous, aligned arrays of the inputs' own types, copied only where need be."""
    if type(given) is not dict and not isinstance(given, Mapping):
        if len(infos) != 1:
            raise InputError(f"expected a dict of the inputs {[x.name for x in infos]}, got {type(given).__name__}")
        given = {infos[0].name: given}
    if len(given) != len(infos) or not all(info.name in given for info in infos):
        raise InputError(f"expected the inputs {[info.name for info in infos]}, got {list(given)}")
    return {info.name: _accept(given[info.name], info, limits) for info in infos}


def check_named_axes(arrays: Arrays, infos: Sequence[TensorInfo]) -> None:
    """Refuse open axes that have one name and different sizes."""
    first: dict[str, tuple[str, int]] = {}
    for info in (x for x in infos if x.name in arrays):
        for axis, size in zip(info.signature, arrays[info.name].shape, strict=False):
            if isinstance(axis, str):
                name, wanted = first.setdefault(axis, (info.name, size))
                if size != wanted:
                    raise InputError(
                        f"input {info.name!r}: expected {axis!r} to be {wanted} as in {name!r}, got {size}"
                    )


def accept_outputs(given: Any, infos: Sequence[TensorInfo]) -> Arrays:
    """The caller's arrays for some or all of the outputs. Their shapes can only be checked against a plan."""
    names = [info.name for info in infos]
    if type(given) is not dict and not isinstance(given, Mapping):
        if len(infos) != 1:
            raise InputError(f"expected a dict of arrays for the outputs {names}, got {type(given).__name__}")
        given = {infos[0].name: given}
    for name, array in given.items():
        if name not in names:
            raise InputError(f"expected outputs among {names}, got {name!r}")
        if not isinstance(array, np.ndarray):
            raise InputError(f"output {name!r}: expected a NumPy array, got {type(array).__name__}")
        if not array.flags.writeable:
            raise InputError(f"output {name!r}: expected a writable array, got a read-only one")
        if 0 in array.strides and is_broadcast(array):
            raise InputError(f"output {name!r}: expected an array with room for every element, got a broadcast one")
    for (name, array), (other_name, other) in combinations(given.items(), 2):
        if np.shares_memory(array, other):
            raise InputError(f"expected separate arrays for the outputs {name!r} and {other_name!r}, got an overlap")
    return dict(given)


def can_write_in_place(output: np.ndarray, inputs: Iterable[np.ndarray]) -> bool:
    """Whether kernels can write straight into a caller's array."""
    plain = output.flags.carray and output.dtype.isnative
    return plain and not any(np.may_share_memory(output, array) for array in inputs)


def deliver(results: Arrays, outputs: Arrays) -> None:
    """Move into the caller's arrays the results that are not there yet: all of them, or none."""
    pending = {name: array for name, array in outputs.items() if results[name] is not array}
    for name, array in pending.items():
        result = results[name]
        if array.shape != result.shape or result.dtype not in (array.dtype, array.dtype.newbyteorder()):
            raise InputError(f"output {name!r}: expected an array of {_described(result)}, got {_described(array)}")
    for name, array in pending.items():
        array[...] = results[name]
        results[name] = array


def _accept(value: Any, info: TensorInfo, limits: Limits) -> np.ndarray:
    array = value if type(value) is np.ndarray else _as_array(value, info)
    if array.shape != info.shape and not fits(array.shape, info):
        extents = ",".join("?" if n is None else repr(n) for n in info.signature)
        advice = _shape_advice(array, info)
        raise InputError(f"input {info.name!r}: expected {info.dtype}[{extents}], got {_described(array)}{advice}")
    if array.nbytes > limits.tensor_bytes:
        limits.check("tensor_bytes", array.nbytes, f"the size in bytes of the input {info.name!r}")
    if array.dtype != info.dtype:
        return _converted(array, info, typed=not isinstance(value, list | tuple | int))
    return contiguous(array)


def _as_array(value: Any, info: TensorInfo) -> np.ndarray:
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except (TypeError, ValueError, BufferError, RuntimeError, OverflowError) as error:
        raise InputError(f"input {info.name!r}: cannot make an array of a {type(value).__name__}: {error}") from error


def fits(shape: Shape, info: TensorInfo) -> bool:
    if not info.ranked:
        return True
    return len(shape) == info.rank and all(
        n == size for n, size in zip(info.signature, shape, strict=True) if isinstance(n, int)
    )


def _shape_advice(array: np.ndarray, info: TensorInfo) -> str:
    for prefix, shape in (("x", array.shape), ("x[None]", (1, *array.shape))):
        if fits(shape, info):
            return f"; add the batch axis with {prefix}"
        last = len(shape) - 1
        for layout, order in (
            ("channels first (NCHW)", (0, last, *range(1, last))),
            ("channels last (NHWC)", (0, *range(2, last + 1), 1)),
        ):
            if last >= 3 and fits(tuple(shape[axis] for axis in order), info):
                return f"; the model takes {layout}, so pass {prefix}.transpose{order}"
    return ""


def _converted(array: np.ndarray, info: TensorInfo, typed: bool) -> np.ndarray:
    """The same numbers in the input's type. Python's integers have no type that could mean anything else."""
    given, wanted = array.dtype, info.dtype
    problem = f"input {info.name!r}: expected {info}, got {_described(array)}"
    if given.newbyteorder("=") == wanted or (not typed and not array.size):
        return array.astype(wanted, order="C")
    if given.kind not in "biufc":
        raise InputError(f"{problem}; pass numbers")
    if info.quantization and (typed or given.kind not in "iu"):
        raise InputError(f"{problem}; {_quantization_advice(info, given)}")
    if given.kind in "biu" and wanted.kind in "iu":
        bounds = np.iinfo(wanted)
        if array.size and not bounds.min <= int(array.min()) <= int(array.max()) <= bounds.max:
            raise InputError(f"{problem} with values from {array.min()} to {array.max()}, which do not fit")
    elif wanted.kind not in "fc" or given.kind not in ("f" + wanted.kind if typed else "biuf" + wanted.kind):
        scaling = ", scaled as the model was trained (images often to 0..1 or -1..1)" if wanted.kind == "f" else ""
        raise InputError(f"{problem}; if the values are right, pass x.astype(np.{wanted}){scaling}")
    try:
        with np.errstate(all="ignore", over="raise"):
            return array.astype(wanted, order="C")
    except FloatingPointError:
        raise InputError(f"{problem} with values too large for {wanted}") from None


def _quantization_advice(info: TensorInfo, given: np.dtype) -> str:
    assert info.quantization is not None
    low, high = np.iinfo(info.dtype).min, np.iinfo(info.dtype).max
    values, scaled = "real values", "np.rint(x / scales) + zero_points"
    if info.quantization.axis is None:
        # The range shows whether pixels must be normalised first.
        values += f" (from {(low - info.zero_point) * info.scale:.3g} to {(high - info.zero_point) * info.scale:.3g})"
        scaled = f"np.rint(x / {info.scale:.9g}) {'-' if info.zero_point < 0 else '+'} {abs(info.zero_point)}"
    advice = f"quantise {values} with np.clip({scaled}, {low}, {high}).astype(np.{info.dtype})"
    if (given, info.dtype) == (np.uint8, np.int8):
        return f"for pixels that span the range, pass (x.astype(int) - 128).astype(np.int8), or else {advice}"
    return advice


def _described(array: np.ndarray) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"
