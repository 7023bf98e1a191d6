"""The Cortex-A53's errata, on code that is made to have their sequences."""

import struct

import numpy as np
import pytest
from llvmlite import binding as llvm

from armlet.backends.neon.compiler import codegen, errata
from armlet.backends.neon.targets import find_target

NOP = 0xD503201F
LOAD_THEN_MULTIPLY = """
define i64 @f(ptr %p, i64 %a, i64 %b) {
  %x = load i64, ptr %p
  %product = mul i64 %x, %a
  %sum = add i64 %product, %b
  ret i64 %sum
}"""


def load_after(padding):
    """A function that has this many bytes before its `adrp`."""
    return f"""
    @value = internal global i64 1
    define i64 @f() prologue [{padding} x i8] zeroinitializer {{
      %x = load volatile i64, ptr @value
      ret i64 %x
    }}"""


def code_section(text, target):
    """The alignment and the instructions of a module's code, read from its ELF section headers."""
    elf = codegen._emitted(llvm.parse_assembly(text), find_target(target))
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    headers = [struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * index) for index in range(count)]
    ((start, size, alignment),) = [(h[4], h[5], h[8]) for h in headers if h[2] & 4]  # executable
    return alignment, np.frombuffer(elf, "<u4", size // 4, start)


@pytest.mark.parametrize(("target", "separated"), [("raspberry-pi-3", True), ("rk3399", True), ("rk3588", False)])
def test_a_multiply_accumulate_never_follows_a_load(target, separated):
    words = code_section(LOAD_THEN_MULTIPLY, target)[1]
    (madd,) = np.flatnonzero(words >> 21 == 0b100_1101_1000)
    assert (words[madd - 1] == NOP) == separated


def test_no_adrp_ends_a_page(monkeypatch):
    def offsets():
        found = [code_section(load_after(padding), "raspberry-pi-3") for padding in range(8128, 8200, 4)]
        assert {alignment for alignment, _ in found} == {4096}
        return {4 * np.flatnonzero(words & 0x9F000000 == 0x90000000).item() % 4096 for _, words in found}

    assert offsets().isdisjoint({0xFF8, 0xFFC})
    monkeypatch.setattr(errata, "has_adrp_at_page_end", lambda code: False)
    assert offsets() >= {0xFF8, 0xFFC}
