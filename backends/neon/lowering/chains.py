"""Depth-first fusion: running neighbouring steps band by band, so that what passes between them stays in cache."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from armlet.backends.neon.kernels.depthwise import Depthwise
from armlet.backends.neon.lowering.context import Call, Context
from armlet.backends.neon.program import WINDOWS


class Chain(NamedTuple):
    calls: list[Call]
    band_rows: int


def find_chains(context: Context) -> list[Chain]:
    uses = Counter(buffer for call in context.calls for buffer in call.buffers())
    cache_bytes = context.target.l2_bytes
    runs: list[list[Call]] = []
    for call in context.calls:
        run = runs[-1] if runs else []
        if run and len(run) <= len(WINDOWS) and _feeds(run[-1], call, uses) and _pays([*run, call], cache_bytes):
            run.append(call)
        else:
            runs.append([call])
    return [Chain(run, _band_rows(run, cache_bytes) if len(run) > 1 else 0) for run in runs]


def _feeds(producer: Call, consumer: Call, uses: Counter) -> bool:
    """Whether all that the one writes is read by the other alone, row after row."""
    if not producer.rows or not consumer.rows:
        return False
    written, read = producer.rows.output, consumer.rows.source
    whole = all(view.is_dense and view.offset == 0 and view.nbytes == view.buffer.nbytes for view in (written, read))
    return whole and written.has_slack and written.buffer is read.buffer and uses[read.buffer] == 2


def _weight_bytes(run: Sequence[Call]) -> int:
    return sum(buffer.nbytes for call in run for buffer in call.buffers() if buffer.value is not None)


def _pays(run: Sequence[Call], cache_bytes: int) -> bool:
    """Every band reads all the weights again, so they must stay in cache, and weigh less than what is kept there."""
    assert run[-2].rows
    passed, weights = run[-2].rows.output.nbytes, _weight_bytes(run)
    return passed > cache_bytes // 32 and weights < min(cache_bytes * 0.6, passed)


def _band_rows(run: Sequence[Call], cache_bytes: int) -> int:
    rows = [call.rows for call in run if call.rows]
    bytes_per_row = sum(part.output.nbytes for part in rows[:-1]) / len(rows[-1].band.needs)
    pair = 2 if any(isinstance(call.kernel, Depthwise) for call in run) else 1  # its tiles are two rows high
    return max(int(cache_bytes / 4 / bytes_per_row) // pair, 1) * pair
