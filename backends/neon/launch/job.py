"""A program in this process, and the tables for one call of it at a time."""

import ctypes
import time
from collections.abc import Sequence

import numpy as np

from armlet.backends.neon import layout as at
from armlet.backends.neon.launch.native import MappedCode
from armlet.backends.neon.launch.pool import POOL
from armlet.backends.neon.program import ARENA, FIRST_TENSOR, SCRATCH, SLACK, SLOT_BITS, WORDS, Program
from armlet.errors import InputError, LimitError, in_layer
from armlet.graph.formulas import bound, evaluator
from armlet.host.memory import Arena, aligned, allocate
from armlet.host.stopping import check_stop

# Below this much work for each thread, handing it over and fetching its data from another core is a loss.
CYCLES_PER_MEMBER = 6_000
# Several chunks for each member let a fast core take over from a slow one.
CYCLES_PER_CHUNK = 150_000
CYCLES_BETWEEN_PAUSES = 50_000_000
"""A loop comes back to Python this often, so that it can be interrupted."""

_RUN = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class LoadedProgram:
    def __init__(self, program: Program, threads: int) -> None:
        self.program, self.code = program, MappedCode(program.code)
        self.words = np.array(program.words)
        self.words[program.kernel_words[:, 0]] = np.array(self.code, np.int64)[program.kernel_words[:, 1]]
        addresses = np.array([constant.ctypes.data for constant in program.constants], np.int64)
        self.words[program.constant_words[:, 0]] += addresses[program.constant_words[:, 1]] << SLOT_BITS
        longest = program.longest_step
        self.threads = threads if longest is None else max(1, min(threads, longest // CYCLES_PER_MEMBER))
        self.run = _RUN(self.code[program.launcher.run])
        self.memory_bytes = evaluator((program.arena_bytes, program.scratch_bytes))
        self.symbols: list[int] = program.symbol_words[:, 1].tolist()
        POOL.reserve(self.threads - 1, program.code[program.launcher.worker])


class Job:
    def __init__(self, loaded: LoadedProgram) -> None:
        self.loaded = loaded
        program, threads = loaded.program, loaded.threads
        self._words = allocate(loaded.words.nbytes + SLACK).view(np.int64)
        self._words[: len(loaded.words)] = loaded.words
        self.status = self._words[:2].data
        self._symbol_words = np.array(program.symbol_words[:, 0])
        self._bases = np.zeros((threads, (aligned(8 * program.slots) + at.LINE) // 8), np.int64)
        self._bases[:, WORDS] = self._words.ctypes.data
        self.tensors = self._bases[0, FIRST_TENSOR : FIRST_TENSOR + len(program.inputs) + len(program.outputs)]
        self._table = allocate(at.FIRST_MEMBER + threads * at.MEMBER_BYTES).view(np.int64)
        self._fields = self._table.data
        self.address = self._table.ctypes.data
        self._sizes: Sequence[int] = ()
        fields = {
            at.WORDS: self._words.ctypes.data,
            at.THREADS: threads,
            at.POOL: POOL.address,
            at.SHARE: loaded.code[program.launcher.share],
            at.CLOCK: time.CLOCK_MONOTONIC,
            at.SLOTS: program.slots,
            at.CYCLES_PER_MEMBER: CYCLES_PER_MEMBER,
            at.CYCLES_PER_CHUNK: CYCLES_PER_CHUNK,
            at.PAUSE_AFTER: CYCLES_BETWEEN_PAUSES,
        }
        fields |= {at.FIRST_MEMBER + i * at.MEMBER_BYTES + at.BASES: x.ctypes.data for i, x in enumerate(self._bases)}
        fill(self._table, fields)

    def prepare(self, sizes: Sequence[int], arena: Arena) -> None:
        """Take the symbols' values and the working memory. The caller keeps the arena alive, and to itself."""
        loaded, bases, self._sizes = self.loaded, self._bases, sizes
        arena_bytes, scratch_bytes = loaded.memory_bytes(sizes)
        _, address = arena.reserve("neon", arena_bytes + SLACK)
        for member in range(loaded.threads):
            bases[member, ARENA], bases[member, SCRATCH] = address, arena.reserve(("neon", member), scratch_bytes)[1]
        if loaded.symbols:
            self._words[self._symbol_words] = [sizes[symbol] for symbol in loaded.symbols]

    def run(self) -> None:
        """`tensors` must hold the addresses of the inputs and then the outputs, as the program has them."""
        self._fields[at.RESUME // 8] = 0
        self.loaded.run(self.address)
        while self._fields[at.RESUME // 8]:
            check_stop()
            self.loaded.run(self.address)
        if self.status[0]:
            failure = bound(self.loaded.program.failures[self.status[0] - 1], self._sizes)
            with in_layer(failure.layer, failure.operator):
                message = failure.message.format(*failure.numbers) if failure.numbers else failure.message
                raise LimitError(message) if failure.is_limit else InputError(f"{message}, got {self.status[1]}")

    def timed(self) -> np.ndarray:
        """Run, and give the seconds that each step took in all."""
        nanoseconds = np.zeros(len(self.loaded.program.phases), np.int64)
        self._fields[at.TIMES // 8] = nanoseconds.ctypes.data
        try:
            self.run()
        finally:
            self._fields[at.TIMES // 8] = 0
        return nanoseconds * 1e-9


def fill(words: np.ndarray, fields: dict[int, int]) -> None:
    words[[offset // 8 for offset in fields]] = list(fields.values())
