"""Which targets this machine can run."""

import functools
import json
import os
import sys
from typing import NamedTuple

from armlet import cache
from armlet.backends.neon.targets import HOST_ARCH, TARGETS, Target, find_target
from armlet.options import Options


class Host(NamedTuple):
    cpu: str
    features: frozenset[str]

    def runs(self, target: Target) -> bool:
        return target.arch == HOST_ARCH and target.needs <= self.features

    @property
    def target(self) -> Target:
        return next(filter(self.runs, TARGETS.values()))


@functools.cache
def host() -> Host:
    """cpuinfo takes longer than a warm start does, so its answer is cached for as long as the CPU is the same."""
    key = f"cpu {_identity()}"
    if (stored := cache.read(key)) is not None:
        cpu, features = json.loads(bytes(stored))
    else:
        cpu, features = _probe()
        cache.write(key, json.dumps([cpu, features]).encode())
    return Host(cpu, frozenset(features))


def _probe() -> tuple[str, list[str]]:
    import cpuinfo

    info = cpuinfo.get_cpu_info()
    features = list(info.get("flags", ()))
    if HOST_ARCH == "x86_64":
        from llvmlite import binding

        # cpuinfo adds what the CPUID instruction claims. LLVM also asks whether the system saves the wide registers.
        usable = binding.get_host_cpu_features()
        features = [flag for flag in features if usable.get(flag.replace("_", ""), True)]
    if sys.platform == "darwin" and HOST_ARCH == "aarch64":
        features.append("asimddp")  # cpuinfo lists no flags on Apple Silicon, all of which has it
    return info.get("brand_raw") or HOST_ARCH, features


def _identity() -> str:
    """Text that is quick to get and differs between CPUs, as when a board's SD card is moved to another."""
    if sys.platform != "linux":
        return str(os.uname())
    with open("/proc/cpuinfo") as listing:
        first_core = iter(listing.readline, "\n")
        stable = ("flags", "Features", "model", "CPU implementer", "CPU part", "isa")
        lines = [line for _, line in zip(range(64), first_core, strict=False) if line.startswith(stable)]
    return HOST_ARCH + "".join(lines)


def chosen_target(options: Options) -> Target:
    name = options.target or os.environ.get("ARMLET_TARGET")
    return find_target(name) if name else host().target
