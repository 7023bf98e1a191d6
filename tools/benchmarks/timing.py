"""Timing calls so that drift in the machine's speed hits every contender alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

ROUNDS = 7
_FEWEST_CALLS = 3
_SPIN_SECONDS = 0.05

Sampler = Callable[[float], list[float]]
"""Calls something for about that many seconds, and gives the time of each call."""


@dataclass(frozen=True)
class Latency:
    median_seconds: float
    p90_seconds: float
    p99_seconds: float
    calls_per_second: float
    calls: int


def sample(run: Callable[[Any], object], arguments: Sequence[Any], seconds: float) -> list[float]:
    """The time of each call. The arguments rotate, so that no engine can reuse a result."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    for argument in itertools.cycle(arguments):
        start = time.perf_counter()
        run(argument)
        times.append(time.perf_counter() - start)
        if start >= end and len(times) >= _FEWEST_CALLS:
            break
    return times


def take_turns(samplers: Mapping[str, Sampler], seconds: float, threads: int) -> dict[str, Latency]:
    """Give each sampler `seconds` in all, in short rounds."""
    rounds: dict[str, list[list[float]]] = {name: [] for name in samplers}
    for _ in range(ROUNDS):
        for name, sampler in samplers.items():
            rounds[name].append(sampler(seconds / ROUNDS))
            if threads > 1:
                time.sleep(_SPIN_SECONDS)  # its workers must stop spinning before the next one starts
    return {name: _latency(times) for name, times in rounds.items()}


def _latency(rounds: list[list[float]]) -> Latency:
    times = np.concatenate(rounds)
    p90, p99 = np.percentile(times, [90, 99]).tolist()
    # A fast round holds more calls than a slow one, so the median gives each round one vote.
    median = statistics.median(map(statistics.median, rounds))
    return Latency(median, p90, p99, len(times) / float(times.sum()), len(times))


def speedup(latencies: Mapping[str, Latency]) -> float | None:
    """The fastest other engine's median over armlet's. Above 1, armlet is ahead."""
    others = [latency.median_seconds for name, latency in latencies.items() if name != "armlet"]
    return min(others) / latencies["armlet"].median_seconds if others and "armlet" in latencies else None
