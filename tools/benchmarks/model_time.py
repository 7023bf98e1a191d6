"""Model the time of one single-threaded inference on a board, beside the format's own runtime. It measures nothing.

    python -m armlet.tools.benchmarks.model_time SYSROOT QEMU BOARD MODEL...

Each engine runs on the board's emulated core, and so picks the kernels that it would pick there. Evenly spaced windows
of its instructions go through llvm-mca's model of that core, and all its loads and stores through a model of the last
cache. The milliseconds are the pipeline's cycles plus the missed bytes at one core's memory bandwidth.

The model has no branch misses, first-level misses or prefetching, and LLVM's pipelines are approximate: its Cortex-A72
is the A57's, and Neoverse N1 stands in for the A76. On the in-order A53 and A55 it charges hand-scheduled code for its
prefetches and split loads and credits it with nothing, so there it only compares versions of armlet, and no peer runs.

SYSROOT comes from .ci/make-sysroot, with armlet and the peers in it. QEMU is an emulator that takes plugins, such as
conda-forge's qemu-execve-aarch64. LLVM 22's llvm-mc-22 and llvm-mca-22 must be on the PATH. ARMLET_PRECISION=float16
models that mode of armlet's.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import armlet
from armlet.settings import Settings
from armlet.tools.benchmarks.emulation import Run, Trace, trace
from armlet.tools.feeds import random_array


class Board(NamedTuple):
    core: str
    pipeline: str
    gigahertz: float
    cache_bytes: int
    gigabytes_a_second: float
    in_order: bool = False


BOARDS = {
    "raspberry-pi-3": Board("cortex-a53", "cortex-a53", 1.4, 512 << 10, 2, in_order=True),
    "rk3566": Board("cortex-a55", "cortex-a55", 1.8, 512 << 10, 4, in_order=True),
    "raspberry-pi-4": Board("cortex-a72", "cortex-a72", 1.5, 1024 << 10, 4),
    "raspberry-pi-5": Board("cortex-a76", "neoverse-n1", 2.4, 2560 << 10, 10),
}


class Estimate(NamedTuple):
    million_instructions: float
    million_cycles: float
    megabytes: float
    milliseconds: float


def disassembled(windows: Sequence[Sequence[bytes]]) -> list[list[str]]:
    code = [b"".join(window) for window in windows]
    words = "0x" + b"".join(code).hex(" ").replace(" ", " 0x")
    command = ["llvm-mc-22", "--disassemble", "-triple=aarch64", "-mattr=+all"]
    text = subprocess.run(command, input=words, capture_output=True, text=True, check=True).stdout
    lines = [line for line in text.splitlines() if not line.strip().startswith(".")]
    assert 4 * len(lines) == sum(map(len, code)), "an instruction did not disassemble"
    each = iter(lines)
    return [[next(each) for _ in range(len(window) // 4)] for window in code]


def pipeline_cycles(windows: Sequence[Sequence[str]], pipeline: str) -> list[int]:
    regions = "".join("\n".join(["# LLVM-MCA-BEGIN", *window, "# LLVM-MCA-END\n"]) for window in windows)
    command = ["llvm-mca-22", "-mtriple=aarch64", f"-mcpu={pipeline}", "-iterations=1", "-call-latency=1"]
    command += ["-skip-unsupported-instructions=any", "-all-views=false", "-summary-view"]
    report = subprocess.run(command, input=regions, capture_output=True, text=True, check=True).stdout
    modelled = sum(map(int, re.findall(r"Instructions: +(\d+)", report)))
    assert modelled > 0.99 * sum(map(len, windows)), "llvm-mca skipped instructions"
    return [*map(int, re.findall(r"Cycles: +(\d+)", report))]


def estimate(traced: Trace, board: Board) -> Estimate:
    windows, instructions, missed = disassembled(traced.windows), traced.instructions / 1e6, traced.missed_bytes / 1e6
    cycles = instructions * sum(pipeline_cycles(windows, board.pipeline)) / sum(map(len, windows))
    return Estimate(instructions, cycles, missed, cycles / board.gigahertz + missed / board.gigabytes_a_second)


def runs_of(path: str, name: str, compiled: Path) -> list[Run]:
    """armlet's and the peer's. The model is compiled here, since that is far slower under emulation."""
    precision = Settings.from_environment().precision or "float32"
    armlet.compile(path, compiled, target=name, precision=precision)
    feed = {info.name: random_array(info, np.random.default_rng(0)) for info in armlet.load(path, ["ref"]).inputs}
    peer = Run("litert" if path.endswith(".tflite") else "onnxruntime", path, feed)
    return [Run("armlet", str(compiled), feed, precision), *[peer] * (not BOARDS[name].in_order)]


def main(sysroot: str, emulator: str, name: str, *paths: str) -> None:
    board, ratios = BOARDS[name], []
    columns = ["Minstructions", "Mcycles", "MB", "ms"]
    columns += [] if board.in_order else [*(f"Peer, {column}" for column in columns), "Ratio"]
    print(f"| {name}, modelled | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    with tempfile.TemporaryDirectory() as folder:
        runs = [runs_of(path, name, Path(folder, f"{i}.armlet")) for i, path in enumerate(paths)]
        traces = iter(trace(sysroot, emulator, board.core, board.cache_bytes, [run for own in runs for run in own]))
    for path, own in zip(paths, runs, strict=True):
        ours, *theirs = estimates = [estimate(next(traces), board) for _ in own]
        ratios += [peer.milliseconds / ours.milliseconds for peer in theirs]
        cells = [*(f"{n:.3g}" for row in estimates for n in row), *(f"{ratio:.2f}" for ratio in ratios[-1:])]
        print(f"| {Path(path).name} | {' | '.join(cells)} |", flush=True)
    if ratios:
        print(f"\nRatio: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    if len(sys.argv) < 5 or sys.argv[3] not in BOARDS:
        sys.exit(f"{__doc__}\nBOARD is one of: {', '.join(BOARDS)}")
    main(*sys.argv[1:])
