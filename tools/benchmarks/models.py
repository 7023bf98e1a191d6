"""Whole models beside the peers, from NumPy in to NumPy out.

Each engine lives in its own process, so that one's spinning threads never slow another.
"""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from armlet.errors import ArmletError
from armlet.tools import peers
from armlet.tools.benchmarks.timing import Latency, Sampler, sample, take_turns

_WARM_STARTS = 7


@dataclass(frozen=True)
class Job:
    path: str
    feeds: Sequence[peers.Arrays]
    threads: int
    backends: tuple[str, ...]
    trusted: bool
    precision: str = "float32"


@dataclass(frozen=True)
class Startup:
    """Whole processes, from their start to the first result."""

    cold_seconds: float | None
    """With an empty compile cache. The peers have none."""
    second_seconds: float | None
    """With a cache that holds one other model."""
    warm_seconds: float
    peak_bytes: int


def measure_latency(job: Job, engines: Sequence[str], seconds: float) -> tuple[dict[str, Latency], dict[str, str]]:
    """The latency of each engine that runs the model, and the refusal of each that does not."""
    context = multiprocessing.get_context("spawn")
    samplers: dict[str, Sampler] = {}
    refusals = {}
    with ExitStack() as cleanup:
        for engine in engines:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, engine, job))
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            try:
                refusal = ours.recv()
            except EOFError:
                refusal = "its process died"
            if refusal:
                refusals[engine] = refusal
            else:
                samplers[engine] = partial(_ask, ours)
        return take_turns(samplers, seconds, job.threads), refusals


def _ask(pipe: Connection, seconds: float) -> list[float]:
    pipe.send(seconds)
    return pipe.recv()


def _serve(pipe: Connection, engine: str, job: Job) -> None:
    quiet = os.open(os.devnull, os.O_WRONLY)  # the peers log from native code
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    try:
        run = peers.start(engine, job.path, job.threads, job.backends, job.trusted, job.precision)
        for feed in job.feeds:
            run(feed)
    except Exception as error:
        pipe.send(peers.refusal(error))
        return
    pipe.send(None)
    while True:
        pipe.send(sample(run, job.feeds, pipe.recv()))


def measure_startup(job: Job, engines: Sequence[str], earlier: Path) -> dict[str, Startup]:
    """`earlier` is a cache that holds just one other model, if it exists. It is left with just this one."""
    with tempfile.TemporaryDirectory(dir=earlier.parent) as folder:
        request, cache = Path(folder, "request"), Path(folder, "cache")
        request.write_bytes(
            pickle.dumps((job.path, job.threads, job.backends, job.trusted, job.precision, job.feeds[0]))
        )
        cold, _ = _first_result(request, cache, "armlet")
        second = _first_result(request, earlier, "armlet")[0] if earlier.exists() else None
        rounds = [{engine: _first_result(request, cache, engine) for engine in engines} for _ in range(_WARM_STARTS)]
        shutil.rmtree(earlier, ignore_errors=True)
        cache.mkdir(exist_ok=True)
        cache.rename(earlier)
    return {
        engine: Startup(
            cold if engine == "armlet" else None,
            second if engine == "armlet" else None,
            min(starts[engine][0] for starts in rounds),
            min(starts[engine][1] for starts in rounds),
        )
        for engine in engines
    }


def _first_result(request: Path, cache: Path, engine: str) -> tuple[float, int]:
    environment = os.environ | {"ARMLET_CACHE_DIR": str(cache)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-m", "armlet.tools.benchmarks.first_result", engine, str(request)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        for line in process.stdout or ():
            if line.startswith(b"peak "):
                return time.perf_counter() - start, int(line.split()[1])
    raise ArmletError(f"{engine} gave no result in a new process, which ended with status {process.returncode}")
