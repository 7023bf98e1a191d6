"""A run of layers as native code: plain data, which any process on a suitable CPU can load."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from armlet.ops.precompiled import Precompiled

SLOT_BITS = 14
"""An address in a frame is `offset << SLOT_BITS | slot`. Each thread has a table with a base address for each slot."""
ABSOLUTE, ARENA, SCRATCH = range(3)
WINDOWS = range(3, 8)
"""Slots for the tensors inside a chain, of which only a few rows exist at a time."""
FIRST_TENSOR = WINDOWS.stop
"""The inputs' slots start here, and the outputs' follow."""

SLACK = 512
"""Bytes that may be read past the end of anything but an input or an output."""
STATUS_BYTES = 64
"""The arena starts with three words: a step's report of failure, the value at fault, and `context.FALL_BACK`."""


class Code(NamedTuple):
    """A linked kernel, which runs at any address that is a multiple of `alignment`."""

    symbol: str
    image: bytes
    entry: int
    alignment: int
    imports: tuple[tuple[str, int], ...]
    """Each function that it calls, and where in the image the loader is to write its address."""


class Band(NamedTuple):
    """How a step's output divides into rows, and what each row needs from the step before it in a chain."""

    tasks_per_row: int
    row_bytes: int
    needs: np.ndarray
    """[rows, 2]: the range of bytes of the previous step's output. Both ends only ever grow."""


class Step(NamedTuple):
    code: int
    frame: int
    """Where its arguments start in `Program.frames`."""
    tasks: int
    grain: int
    """Its tasks may be divided at multiples of this, into parts that are no smaller."""
    band: Band | None = None


class Phase(NamedTuple):
    """Work that threads share, and finish before the next begins: one step, or a chain that runs band by band."""

    steps: tuple[Step, ...]
    band_rows: int
    cycles: int
    """A rough cost, which decides how many threads are worth waking."""
    title: str
    layers: tuple[str, ...]
    multiply_adds: int


class Launcher(NamedTuple):
    """The code that runs programs, as indices into `Program.code`."""

    run: int
    share: int
    worker: int
    slide: int
    direct: int


@dataclass(frozen=True, eq=False)
class Program(Precompiled):
    target: str
    system: str
    code: tuple[Code, ...]
    launcher: Launcher
    phases: tuple[Phase, ...]
    frames: np.ndarray
    constants: tuple[np.ndarray, ...]
    relocations: np.ndarray
    """[n, 2]: a word of `frames`, and the constant whose address is to be added to it."""
    arena_bytes: int
    scratch_bytes: int
    failures: tuple[tuple[str, str, str], ...]
    """The layer, operator and message for each status above zero."""
