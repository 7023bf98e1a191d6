"""A program in this process, and the memory for one call of it at a time."""

import ctypes
import time
from collections.abc import Sequence

import numpy as np

from armlet.backends.neon import layout as at
from armlet.backends.neon.launch.native import MappedCode
from armlet.backends.neon.launch.pool import POOL
from armlet.backends.neon.launch.schedule import Schedule
from armlet.backends.neon.program import ARENA, FIRST_TENSOR, SCRATCH, SLACK, SLOT_BITS, Program
from armlet.errors import InputError, in_layer
from armlet.host.memory import aligned, allocate

_RUN = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class LoadedProgram:
    def __init__(self, program: Program, threads: int, each_phase: bool = False) -> None:
        self.program = program
        self.code = MappedCode(program.code)
        self._frames = np.array(program.frames)
        addresses = np.array([constant.ctypes.data for constant in program.constants], np.int64)
        self._frames[program.relocations[:, 0]] += addresses[program.relocations[:, 1]] << SLOT_BITS
        self.schedule = Schedule(program, self.code, self._frames.ctypes.data, threads, each_phase)
        self.run = _RUN(self.code[program.launcher.run])
        POOL.reserve(self.schedule.team - 1, program.code[program.launcher.worker])


class Job:
    def __init__(self, loaded: LoadedProgram) -> None:
        self.loaded = loaded
        program, schedule = loaded.program, loaded.schedule
        count = len(program.inputs) + len(program.outputs)
        self._arena = allocate(program.arena_bytes + SLACK)
        self._scratch = [allocate(schedule.scratch_bytes) for _ in range(schedule.team)]
        self._bases = np.zeros((schedule.team, (aligned(8 * (FIRST_TENSOR + count)) + at.LINE) // 8), np.int64)
        self._bases[:, ARENA] = self._arena.ctypes.data
        self._bases[:, SCRATCH] = [scratch.ctypes.data for scratch in self._scratch]
        self.tensors = self._bases[0, FIRST_TENSOR : FIRST_TENSOR + count]
        self.status = self._arena[:16].data.cast("q")
        self._words = allocate(at.FIRST_MEMBER + schedule.team * at.MEMBER_BYTES).view(np.int64)
        self.address = self._words.ctypes.data
        fields = {
            at.PHASES: schedule.phases.ctypes.data,
            at.PHASE_COUNT: len(schedule.phases),
            at.CHUNKS: schedule.chunks.ctypes.data,
            at.TEAM: schedule.team,
            at.POOL: POOL.address,
            at.SHARE: loaded.code[program.launcher.share],
            at.CLOCK: time.CLOCK_MONOTONIC,
            at.TENSOR_COUNT: count,
            at.STATUS: self._arena.ctypes.data,
            **{
                at.FIRST_MEMBER + i * at.MEMBER_BYTES + at.BASES: bases.ctypes.data
                for i, bases in enumerate(self._bases)
            },
        }
        fill(self._words, fields)

    def bind(self, arrays: Sequence[np.ndarray]) -> None:
        """The inputs and then the outputs, contiguous and as the program has them. The caller keeps them alive."""
        self.tensors[:] = [array.ctypes.data for array in arrays]

    def run(self) -> None:
        self.loaded.run(self.address)
        if self.status[0]:
            layer, operator, message = self.loaded.program.failures[self.status[0] - 1]
            with in_layer(layer, operator):
                raise InputError(f"{message}, got {self.status[1]}")

    def timed(self) -> np.ndarray:
        """Run, and give the seconds from the first phase's start to each phase's start, and to the end."""
        stamps = np.zeros((len(self.loaded.schedule.phases) + 1, 2), np.int64)
        self._words[at.TIMES // 8] = stamps.ctypes.data
        try:
            self.run()
        finally:
            self._words[at.TIMES // 8] = 0
        return (stamps - stamps[0]) @ [1, 1e-9]


def fill(words: np.ndarray, fields: dict[int, int]) -> None:
    words[[offset // 8 for offset in fields]] = list(fields.values())
