"""Keeping code clear of two faults of the Cortex-A53, the core of the Raspberry Pi 3 and Zero 2.

Erratum 835769: a 64-bit multiply-accumulate straight after a memory access can give a wrong result. LLVM has a
feature that puts a `nop` between them.

Erratum 843419: an `adrp` in the last two words of a 4 KiB page can make a later load or store use a wrong address.
Linkers usually repair that. Here each object's code starts on a page, which makes its offsets final, and it is moved
along until no `adrp` lies in such a place. armlet's linker and loader honour that alignment.
"""

import numpy as np
from llvmlite import binding as llvm

from armlet.backends.neon.targets import Target

PAGE_BYTES = 4096
FEATURE = "+fix-cortex-a53-835769"
SHIFTS = range(0, PAGE_BYTES, 16)
"""The distances to try, in bytes. Each keeps the alignment of loops."""

_ADRP_MASK, _ADRP = 0x9F00_0000, 0x9000_0000


def applies_to(target: Target) -> bool:
    """Whether a Cortex-A53 could run the target's code."""
    return target.arch == "aarch64" and target.system != "darwin" and not target.needs


def page_start(shift: int) -> str:
    """A module to link a kernel into. Its one function is never called: it aligns the code, and then moves it."""
    padding = f"prologue [{shift} x i8] zeroinitializer"
    return f"define internal void @page_start() nounwind align {PAGE_BYTES} {padding} {{ ret void }}"


def has_adrp_at_page_end(object_code: bytes) -> bool:
    file = llvm.ObjectFileRef.from_data(object_code)
    for section in file.sections():
        if section.is_text():
            words = np.frombuffer(section.data(), "<u4")
            offsets = 4 * np.flatnonzero(words & _ADRP_MASK == _ADRP)
            if (offsets % PAGE_BYTES >= PAGE_BYTES - 8).any():
                return True
    return False
