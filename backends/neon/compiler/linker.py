"""From LLVM's ELF object to an image that runs wherever it is mapped, so that loading it needs no linker.

Code and constants are laid end to end, and refer to each other by distance. Each function of the C library or of Python
gets a stub, which jumps through a word that the loader fills in.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

from armlet.backends.neon.program import Code
from armlet.errors import CompilerError

_PAGE_BYTES = 4096
"""What `adrp` counts in, whatever the system's own pages are."""
_X86_64, _AARCH64 = 62, 183
_SYMBOL_TABLE, _RELOCATIONS, _ZEROS = 2, 4, 8
_WRITABLE, _LOADED = 1, 2

# Each jumps to the address in the word that follows it.
_STUBS = {
    _X86_64: bytes.fromhex("ff25 02000000 cccc"),  # jmp [rip + 2]
    _AARCH64: struct.pack("<II", 0x5800_0050, 0xD61F_0200),  # ldr x16, . + 8; br x16
}


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    start: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def _distance(word: int, target: int, place: int) -> int:
    return (target - place) & 0xFFFF_FFFF


def _branch(word: int, target: int, place: int) -> int:
    return word | (target - place) >> 2 & 0x3FF_FFFF


def _pages(word: int, target: int, place: int) -> int:
    pages = target // _PAGE_BYTES - place // _PAGE_BYTES
    return word | (pages & 3) << 29 | (pages >> 2 & 0x7_FFFF) << 5


def _within_page(unit: int) -> Callable[[int, int, int], int]:
    return lambda word, target, place: word | target % _PAGE_BYTES // unit << 10


# By machine and relocation type: the new 32-bit word, from the old one, what it refers to, and where it lies.
_PATCHES = {
    (_X86_64, 2): _distance,  # PC32
    (_X86_64, 4): _distance,  # PLT32
    (_AARCH64, 261): _distance,  # PREL32
    (_AARCH64, 275): _pages,  # ADR_PREL_PG_HI21
    (_AARCH64, 277): _within_page(1),  # ADD_ABS_LO12_NC
    (_AARCH64, 278): _within_page(1),  # LDST8_ABS_LO12_NC, and so on
    (_AARCH64, 284): _within_page(2),
    (_AARCH64, 285): _within_page(4),
    (_AARCH64, 286): _within_page(8),
    (_AARCH64, 299): _within_page(16),
    (_AARCH64, 282): _branch,  # JUMP26
    (_AARCH64, 283): _branch,  # CALL26
}
# These ask for a word that holds the symbol's address, as x86 code does to keep a function in a register.
_THROUGH_WORD = {(_X86_64, 9), (_X86_64, 41), (_X86_64, 42)}  # GOTPCREL, GOTPCRELX, REX_GOTPCRELX


def link(elf: bytes, symbol: str) -> Code:
    """Every section keeps its alignment, which the fix for the Cortex-A53's erratum 843419 depends on."""
    machine, table, count = struct.unpack_from("<18xH20xQ12xH", elf)
    sections = [_Section._make(struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * index)) for index in range(count)]
    image, alignment = bytearray(), 1

    def content(section: _Section) -> bytes:
        return bytes(section.size) if section.kind == _ZEROS else elf[section.start : section.start + section.size]

    def append(data: bytes, boundary: int) -> int:
        nonlocal alignment
        alignment = max(alignment, boundary)
        image.extend(bytes(-len(image) % max(boundary, 1)) + data)
        return len(image) - len(data)

    if any(section.flags & _WRITABLE and section.size for section in sections):
        raise CompilerError(f"expected {symbol} to have only code and constants, got variables")
    starts = {index: append(content(x), x.alignment) for index, x in enumerate(sections) if x.flags & _LOADED}

    (symbols,) = (section for section in sections if section.kind == _SYMBOL_TABLE)
    names, places, imports = content(sections[symbols.link]), list[int](), dict[str, int]()
    for name_at, home, value in struct.iter_unpack("<I2xHQ8x", content(symbols)):
        name = names[name_at : names.index(0, name_at)].decode()
        if name and not home:
            places.append(append(_STUBS[machine] + bytes(8), 16))
            imports[name] = len(image) - 8
        else:
            places.append(starts.get(home, 0) + value)
        if name == symbol:
            entry = places[-1]

    for section in (x for x in sections if x.kind == _RELOCATIONS and x.info in starts):
        for offset, kind, number, addend in struct.iter_unpack("<QIIq", content(section)):
            place, target, patch = starts[section.info] + offset, places[number], _PATCHES.get((machine, kind))
            if (machine, kind) in _THROUGH_WORD and target + 8 in imports.values():
                target, patch = target + 8, _distance
            if patch is None:
                raise CompilerError(f"expected relocations that armlet's linker knows, got type {kind} in {symbol}")
            if patch is _pages:
                alignment = max(alignment, _PAGE_BYTES)
            (word,) = struct.unpack_from("<I", image, place)
            struct.pack_into("<I", image, place, patch(word, target + addend, place))
    return Code(symbol, bytes(image), entry, alignment, tuple(imports.items()))
