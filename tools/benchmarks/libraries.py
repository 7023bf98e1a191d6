"""Unedited PyPI libraries, on their own engine and under `armlet exec`."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from armlet.errors import ArmletError
from armlet.tools.benchmarks.programs import PROGRAMS

_LAUNCHERS = {"own": [], "armlet": ["-m", "armlet.tools", "exec"]}
_NO_REPORTING = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Cost:
    process_seconds: float
    """From the start of the process to its end."""
    work_seconds: float
    """The part after the library has started."""
    peak_bytes: int


@dataclass(frozen=True)
class Comparison:
    first_seconds: float
    """armlet's first process, which starts with an empty compile cache."""
    own: Cost
    armlet: Cost
    difference: str
    """The first way in which the results differ, if there is one."""


def compare_library(name: str, rounds: int = 3, count: int | None = None) -> Comparison:
    """Each engine's median over the processes after its first. Each round has inputs that no earlier one saw."""
    program, differences = PROGRAMS[name], []
    costs: dict[str, list[Cost]] = {engine: [] for engine in _LAUNCHERS}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | _NO_REPORTING | {"ARMLET_CACHE_DIR": str(Path(folder, "cache"))}
        for seed in range(1 + rounds):
            rng, results = np.random.default_rng(seed), {}
            inputs = [program.sample(rng) for _ in range(count or program.inputs)]
            Path(folder, "inputs").write_bytes(pickle.dumps(inputs))
            for engine in _LAUNCHERS:
                cost, results[engine] = _run(name, engine, Path(folder), environment)
                costs[engine].append(cost)
                environment["HF_HUB_OFFLINE"] = "1"  # the first process has fetched the models
            differences.append(difference(results["own"], results["armlet"], program.tolerance))
    own, armlet = (_median(each[1:] or each) for each in costs.values())
    return Comparison(costs["armlet"][0].process_seconds, own, armlet, next(filter(None, differences), ""))


def _run(name: str, engine: str, folder: Path, environment: dict[str, str]) -> tuple[Cost, Any]:
    program = ["-m", "armlet.tools.benchmarks.programs", name, str(folder / "inputs"), str(folder / "report")]
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *_LAUNCHERS[engine], *program], capture_output=True, env=environment)
    elapsed = time.perf_counter() - start
    if done.returncode:
        raise ArmletError(f"{name} failed on its {engine} engine: {done.stderr.decode(errors='replace')[-600:]}")
    seconds, peak, on_armlet, results = pickle.loads((folder / "report").read_bytes())
    if on_armlet != (engine == "armlet"):
        raise ArmletError(f"{name} did not run on its {engine} engine")
    return Cost(elapsed, seconds, peak), results


def _median(costs: list[Cost]) -> Cost:
    columns: Any = zip(*(vars(cost).values() for cost in costs), strict=True)
    return Cost(*map(statistics.median_low, columns))


def difference(wanted: Any, got: Any, tolerance: float, place: str = "results") -> str:
    """Where two nests of lists, dicts and arrays first differ, or nothing."""
    if isinstance(wanted, list | tuple) and isinstance(got, list | tuple) and len(wanted) == len(got):
        wanted, got = dict(enumerate(wanted)), dict(enumerate(got))
    if isinstance(wanted, Mapping) and isinstance(got, Mapping) and wanted.keys() == got.keys():
        found = (difference(x, got[key], tolerance, f"{place}[{key!r}]") for key, x in wanted.items())
        return next(filter(None, found), "")
    if isinstance(wanted, float | np.floating | np.ndarray) and np.shape(wanted) == np.shape(got):
        gap = np.abs(np.subtract(wanted, got, dtype=float)).max(initial=0)
        return "" if gap <= tolerance else f"{place} is off by {gap:.3g}"
    same = type(wanted) is type(got) and not isinstance(wanted, list | tuple | Mapping | np.ndarray) and wanted == got
    return "" if same else f"{place} is {got!r:.80}, not {wanted!r:.80}"
