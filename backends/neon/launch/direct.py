"""Calling a job from Python as a builtin function: the table that `kernels.launcher.Direct` reads."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from armlet.backends.neon import layout as at
from armlet.backends.neon.launch.job import Job, fill
from armlet.graph.formulas import bound
from armlet.host.memory import Arena


@functools.cache
def arrays_are_as_expected() -> bool:
    """Whether Python and NumPy lay their objects out as `layout` says. If not, every call takes the ordinary way."""

    def word(address: int) -> int:
        return ctypes.c_int64.from_address(address).value

    def kind(dtype: np.dtype) -> int:
        return word(id(dtype) + header + at.DTYPE_KIND)

    header, plain = object.__basicsize__, np.zeros((2, 3, 5), np.float32)
    fields, unaligned = id(plain) + header, np.zeros(9, np.uint8)[1:].view(np.float32)
    if np.ndarray.__basicsize__ < header + at.ARRAY_FLAGS + 8 or word(fields + at.OBJECT_TYPE) != id(np.ndarray):
        return False
    dtypes = [np.dtype(code) for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ">f4")]
    return (
        word(fields + at.ARRAY_DATA) == plain.ctypes.data
        and word(fields + at.ARRAY_RANK) & 0xFFFF == plain.ndim
        and word(fields + at.ARRAY_DTYPE) == id(plain.dtype)
        and all(word(id(x) + header + at.ARRAY_FLAGS) & 0xFFF == x.flags.num for x in (plain, plain.T, unaligned))
        and plain.flags.num & at.C_CONTIGUOUS_AND_ALIGNED == at.C_CONTIGUOUS_AND_ALIGNED
        and all(~x.flags.num & at.C_CONTIGUOUS_AND_ALIGNED for x in (plain.T, unaligned))
        and tuple(word(word(fields + at.ARRAY_SHAPE) + 8 * axis) for axis in range(3)) == plain.shape
        and len(set(map(kind, dtypes))) == len(dtypes)
    )


def addresses(arrays: Sequence[np.ndarray]) -> list[int]:
    """Of the arrays' data. Asking NumPy for each takes longer than a small step does."""
    if not arrays_are_as_expected():
        return [array.ctypes.data for array in arrays]
    word, offset = ctypes.c_int64.from_address, object.__basicsize__ + at.ARRAY_DATA
    return [word(id(array) + offset).value for array in arrays]


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_TAKES_ONE_OBJECT = 0x0008
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def builtin_function(job: Job, names: Sequence[str], sizes: Sequence[int], arena: Arena) -> Callable[[Any], Any]:
    """The job behind `kernels.launcher.Direct`. `names` are those of the program's inputs, and then its outputs."""
    program = job.loaded.program
    job.prepare(sizes, arena)
    table = np.zeros((at.FIRST_RECORD + len(names) * at.RECORD_BYTES) // 8, np.int64)
    fields = {
        at.RUN: job.loaded.code[program.launcher.run],
        at.DIRECT_JOB: job.address,
        at.TENSORS: job.tensors.ctypes.data,
        at.INPUTS: len(program.inputs),
        at.OUTPUTS: len(program.outputs),
        at.DICT_TYPE: id(dict),
        at.ARRAY_TYPE: id(np.ndarray),
        at.EMPTY: id(np.empty),
        at.NONE: id(None),
        at.HEADER: object.__basicsize__,
    }
    referenced: list[object] = [job, table, arena]
    for position, (name, info) in enumerate(zip(names, bound(program.inputs + program.outputs, sizes), strict=True)):
        record, dtype = at.FIRST_RECORD + position * at.RECORD_BYTES, np.dtype(info.dtype.name)
        description = dtype if position < len(program.inputs) else (info.shape, dtype)
        shape = np.array(info.shape, np.int64)
        fields[record + at.KEY], fields[record + at.DESCRIPTION] = id(name), id(description)
        fields[record + at.RANK], fields[record + at.SHAPE] = info.rank, shape.ctypes.data
        referenced += [name, description, shape]
    fill(table, fields)
    definition = _MethodDefinition(b"run", job.loaded.code[program.launcher.direct], _TAKES_ONE_OBJECT, None)
    return _new_builtin(ctypes.addressof(definition), (table.ctypes.data, definition, referenced), None)
