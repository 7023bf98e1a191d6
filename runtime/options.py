"""How a model is to be planned and run."""

import os
from dataclasses import dataclass

from armlet.errors import LimitError, OptionError


@dataclass(frozen=True)
class Limits:
    """Sizes past which a model is refused before anything is allocated."""

    tensor_bytes: int = 4 << 30
    layers: int = 200_000
    nesting: int = 32
    loop_trips: int = 1_000_000

    def check(self, limit: str, amount: int, what: str) -> None:
        allowed = getattr(self, limit)
        if amount > allowed:
            raise LimitError(f"{what} is {amount:,}, past the limit of {allowed:,}; Limits({limit}=...) raises it")


@dataclass(frozen=True)
class Options:
    backends: tuple[str, ...] = ("neon", "ref")
    threads: int | None = None
    """At most this many threads work on one call. None means every CPU that the process may use."""
    target: str | None = None
    """The instruction set, core or board to compile for. None means this machine."""
    optimize: bool = True
    """Rewrite and fuse layers. Without it, each layer runs as a workload of its own."""
    any_size: bool = False
    """Other input sizes will follow, so a backend should compile code that serves them all."""
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        if not self.backends:
            raise OptionError("expected at least one backend, got none")
        if self.threads is not None and (not hasattr(self.threads, "__index__") or self.threads < 1):
            raise OptionError(f"expected threads to be a positive integer or None, got {self.threads!r}")

    @property
    def thread_count(self) -> int:
        """Threads beyond the CPUs in the affinity mask would only wait for each other."""
        return min(self.threads or usable_cpus(), usable_cpus())


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
