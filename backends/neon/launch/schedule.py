"""Dividing a program's phases among threads, as a table of calls."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from armlet.backends.neon import layout as at
from armlet.backends.neon.program import SLACK, WINDOWS, Phase, Program, Step
from armlet.host.memory import aligned

# Below this much work for each thread, handing it over and fetching its data from another core is a loss.
CYCLES_PER_MEMBER = 6_000
# Several chunks for each member let a fast core take over from a slow one.
CYCLES_PER_CHUNK = 150_000
MOST_CHUNKS_PER_MEMBER = 4

Call = tuple[int, int, int, int]


class Schedule:
    """The tables of `launch.layout`, for one thread count. With `each_phase`, serial phases are not run together."""

    def __init__(self, program: Program, code: Sequence[int], frames: int, threads: int, each_phase: bool) -> None:
        self._code, self._frames, self._slide = code, frames, code[program.launcher.slide]
        phases: list[tuple[int, int, int]] = []
        chunks: list[list[Call]] = []
        self._window_bytes = [0] * len(WINDOWS)
        self._slides = np.zeros((len(WINDOWS), 2), np.int64)
        for phase in program.phases:
            team, parts = _divide(phase, threads)
            calls = [list(self._calls(phase, first, last)) for first, last in parts]
            if team == 1 and phases and phases[-1][1] == 1 and not each_phase:
                chunks[-1] += calls[0]
            else:
                phases.append((len(chunks), team, len(parts) // team))
                chunks += calls
        self.scratch_bytes = aligned(program.scratch_bytes + SLACK)
        for slide, slot, nbytes in zip(self._slides, WINDOWS, self._window_bytes, strict=True):
            slide[:] = slot, self.scratch_bytes
            self.scratch_bytes += aligned(nbytes + SLACK)
        self.team = max((team for _, team, _ in phases), default=1)
        self.phases = np.array(phases, np.int64)
        self._table = np.array([call for chunk in chunks for call in chunk], np.int64)
        self.chunks = self._table.ctypes.data + at.CALL_BYTES * np.cumsum([0, *map(len, chunks)], dtype=np.int64)

    def _call(self, step: Step, first: int, last: int) -> Call:
        return self._code[step.code], self._frames + 8 * step.frame, first, last

    def _calls(self, phase: Phase, first: int, last: int) -> Iterator[Call]:
        if len(phase.steps) == 1:
            yield self._call(phase.steps[0], first, last)
            return
        # A chain: for each band of the last step's rows, every step makes the rows that the next one lacks.
        bands = [step.band for step in phase.steps if step.band]
        made = [0] * len(bands)
        for start in range(first, last, phase.band_rows):
            wanted = [(start, min(start + phase.band_rows, last))]
            for position in reversed(range(1, len(bands))):
                low, high = wanted[0]
                low, needs, row_bytes = max(low, made[position]), bands[position].needs, bands[position - 1].row_bytes
                if low < high:
                    wanted.insert(0, (int(needs[low, 0]) // row_bytes, -(-int(needs[high - 1, 1]) // row_bytes)))
                else:
                    wanted.insert(0, (0, 0))
            for position, (step, band, (low, high)) in enumerate(zip(phase.steps, bands, wanted, strict=True)):
                if high <= made[position]:
                    continue
                new = max(low, made[position])
                if step is not phase.steps[-1]:
                    self._window_bytes[position] = max(self._window_bytes[position], (high - low) * band.row_bytes)
                    yield self._slide, self._slides[position].ctypes.data, low * band.row_bytes, new * band.row_bytes
                if new < high:
                    yield self._call(step, new * band.tasks_per_row, high * band.tasks_per_row)
                made[position] = high


def _divide(phase: Phase, threads: int) -> tuple[int, list[tuple[int, int]]]:
    """The size of the team, and the same number of ranges for each: of tasks, or of a chain's rows."""
    step = phase.steps[-1]
    chained = len(phase.steps) > 1
    total, grain = (len(step.band.needs), 1) if chained and step.band else (step.tasks, step.grain)
    units = max(total // grain, 1)
    team = max(1, min(threads, units, phase.cycles // CYCLES_PER_MEMBER))
    # Each chunk of a chain computes its first rows' neighbours again, so it should be many rows long.
    most = min(
        MOST_CHUNKS_PER_MEMBER, units // team // (16 if chained else 4), phase.cycles // team // CYCLES_PER_CHUNK
    )
    count = team * max(1, most) if team > 1 else 1
    return team, list(pairwise([*(units * i // count * grain for i in range(count)), total]))
