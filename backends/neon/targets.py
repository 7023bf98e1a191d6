"""The instruction sets that kernels are compiled for. A target is a value, so any host can compile for any of them."""

import platform
import sys
from typing import NamedTuple

from armlet.errors import OptionError

# The kernel names its own architecture, and 32-bit Raspberry Pi OS runs on a 64-bit kernel.
_MACHINE = platform.machine().lower() if sys.maxsize > 2**32 else "32-bit"
HOST_ARCH = {"arm64": "aarch64", "amd64": "x86_64"}.get(_MACHINE, _MACHINE)


class Target(NamedTuple):
    name: str
    description: str
    family: str
    """Whose intrinsics it may use: "arm", "x86", or "portable" for none."""
    cpu: str
    features: str
    """LLVM's names. They are always given, because LLVM does not detect an Arm host's."""
    needs: frozenset[str]
    """The flags, as cpuinfo spells them, of a CPU that can run it."""
    vector_bytes: int
    registers: int
    dot: bool = False
    """It has a four-way dot product of bytes."""
    matrix: bool = False
    """It has the 2x8 by 8x2 product of bytes."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 256 << 10
    """The share of the second-level cache that one core can count on."""
    wanted_system: str = sys.platform

    @property
    def arch(self) -> str:
        return {"arm": "aarch64", "x86": "x86_64"}.get(self.family, HOST_ARCH)

    @property
    def system(self) -> str:
        """The operating system that the code is for. Code for another architecture is for a Linux board."""
        return self.wanted_system if self.arch == HOST_ARCH else "linux"

    @property
    def lanes(self) -> int:
        """Of 32 bits."""
        return self.vector_bytes // 4

    @property
    def far_bytes_per_cycle(self) -> int:
        """From beyond the second-level cache, which on a board is main memory."""
        return 16 if self.family == "x86" else 2

    @property
    def masks(self) -> bool:
        """A vector load or store can leave out lanes at no cost."""
        return self.vector_bytes == 64

    @property
    def dot_input(self) -> str:
        """The type that the dot product takes its activations in. Its weights are always int8."""
        return "uint8" if self.family == "x86" else "int8"


# x86-64-v3 lets LLVM use all of these, and a hypervisor can hide any one. Linux calls lzcnt "abm".
_AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe", "popcnt"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512_vnni"}
_DOTPROD = frozenset({"asimddp"})

# In order of preference.
TARGETS = {
    target.name: target
    for target in (
        Target("neon-i8mm", "Neon with sdot and smmla", "arm", "generic", "+neon,+dotprod,+i8mm", _DOTPROD | {"i8mm"},
               16, 32, dot=True, matrix=True, l1_bytes=64 << 10, l2_bytes=512 << 10),
        Target("neon-dotprod", "Neon with sdot", "arm", "generic", "+neon,+dotprod", _DOTPROD, 16, 32, dot=True),
        Target("neon", "baseline Neon", "arm", "generic", "+neon", frozenset(), 16, 32),
        Target("avx512-vnni", "AVX-512 with VNNI", "x86", "x86-64-v4", "+avx512vnni,-prefer-256-bit", _AVX512,
               64, 32, dot=True, l2_bytes=1 << 20),
        Target("avx2-vnni", "AVX2 with VNNI", "x86", "x86-64-v3", "+avxvnni", _AVX2 | {"avx_vnni"},
               32, 16, dot=True, l2_bytes=1 << 20),
        Target("avx2", "AVX2 with FMA", "x86", "x86-64-v3", "", _AVX2, 32, 16, l2_bytes=512 << 10),
        Target("portable", "portable 128-bit vectors", "portable", "", "", frozenset(), 16, 16),
    )
}  # fmt: skip

ALIASES = {
    alias: name
    for name, aliases in {
        "neon": "cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73 raspberry-pi-3 raspberry-pi-4 "
        "raspberry-pi-zero-2 imx8m rk3399 jetson-nano graviton graviton1",
        "neon-dotprod": "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-x1 neoverse-n1 raspberry-pi-5 "
        "rk3566 rk3568 rk3588 imx93 jetson-orin graviton2",
        "neon-i8mm": "cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-a725 cortex-x2 cortex-x3 "
        "cortex-x4 neoverse-n2 neoverse-v1 neoverse-v2 graviton3 graviton4",
    }.items()
    for alias in aliases.split()
}


def find_target(name: str) -> Target:
    """The target for an instruction set, core or board. Case and punctuation do not matter.

    A core or a board runs Linux, whatever compiles for it.
    """

    def plain(text: str) -> str:
        return "".join(filter(str.isalnum, str(text).lower()))

    for known in (*TARGETS, *ALIASES):
        if plain(known) == plain(name):
            return TARGETS.get(known) or TARGETS[ALIASES[known]]._replace(wanted_system="linux")
    raise OptionError(f"unknown target {name!r}: expected one of {', '.join([*TARGETS, *ALIASES])}")
