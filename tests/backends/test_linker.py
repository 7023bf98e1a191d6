"""Linked code finds its constants and the C library, wherever it is mapped."""

import ctypes
import math

import numpy as np
import pytest
from llvmlite import binding as llvm

import armlet
from armlet.backends.neon.compiler import codegen
from armlet.backends.neon.compiler.linker import link
from armlet.backends.neon.detection import host
from armlet.backends.neon.launch.native import MappedCode
from armlet.backends.neon.targets import find_target
from tests.backends.test_errata import load_after

KINDS = {"i8": 3, "i16": 500, "i32": 70_000, "i64": 1 << 40}


def linked(text, target=None):
    return link(codegen._emitted(llvm.parse_assembly(text), target or host().target), "f")


def results(texts, *arguments, kind=ctypes.c_int64):
    code = MappedCode([linked(text) for text in texts])
    return [ctypes.CFUNCTYPE(kind, *[kind] * len(arguments))(address)(*arguments) for address in code]


@pytest.mark.aarch64
def test_constants_of_every_width_pages_away():
    def text(kind, value):
        return f"""
        @far = internal constant {{ [9000 x i8], {kind} }} {{ [9000 x i8] zeroinitializer, {kind} {value} }}
        @near = internal constant {kind} 1
        define i64 @f() {{
          %a = load volatile {kind}, ptr getelementptr ({{ [9000 x i8], {kind} }}, ptr @far, i32 0, i32 1)
          %b = load volatile {kind}, ptr @near
          %c = add {kind} %a, %b
          %d = {"bitcast" if kind == "i64" else "zext"} {kind} %c to i64
          ret i64 %d
        }}"""

    assert results([text(*pair) for pair in KINDS.items()]) == [value + 1 for value in KINDS.values()]


@pytest.mark.aarch64
def test_a_jump_table():
    cases = " ".join(f"i64 {i}, label %case{i}" for i in range(20))
    bodies = "".join(f"case{i}: %r{i} = sdiv i64 %y, {i + 3}\n ret i64 %r{i}\n" for i in range(20))
    text = f"define i64 @f(i64 %x, i64 %y) {{ switch i64 %x, label %case0 [{cases}]\n{bodies} }}"
    assert [results([text], i, 1000)[0] for i in range(20)] == [1000 // (i + 3) for i in range(20)]


@pytest.mark.aarch64
def test_calls_and_jumps_to_the_c_library():
    text = """
    declare double @sin(double)
    declare double @cos(double)
    define double @f(double %x) {
      %a = call double @sin(double %x)
      %b = fmul double %a, 1.234375
      %c = tail call double @cos(double %b)
      ret double %c
    }"""
    assert results([text] * 2, 0.5, kind=ctypes.c_double) == [math.cos(math.sin(0.5) * 1.234375)] * 2


def test_no_adrp_ends_a_page_once_mapped():
    texts = [load_after(padding).replace("global", "constant") for padding in range(8160, 8200, 4)]
    kernels = [linked(text, find_target("raspberry-pi-3")) for text in texts]
    code = MappedCode(kernels)
    for kernel, entry in zip(kernels, code, strict=True):
        start = entry - kernel.entry
        words = np.frombuffer(ctypes.string_at(start, len(kernel.image) // 4 * 4), "<u4")
        (adrp,) = start + 4 * np.flatnonzero(words & 0x9F000000 == 0x90000000)
        assert start % 4096 == 0
        assert adrp % 4096 < 0xFF8


def test_what_cannot_be_linked_or_found_is_an_error():
    with pytest.raises(armlet.CompilerError, match="variables"):
        linked(load_after(4))
    with pytest.raises(armlet.UnsupportedError, match="no_such_function"):
        results(["declare i64 @no_such_function() define i64 @f() { %x = call i64 @no_such_function() ret i64 %x }"])
