"""Tracing one single-threaded inference on an emulated Arm core, for `model_time`.

A QEMU plugin counts the thread's instructions, writes out evenly spaced windows of them, and passes every load and
store through a model of the last cache. Like all of armlet's native code, it is written through llvmlite.
"""

import ctypes
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from armlet.tools import peers

_MARK = 4242
"""A system call that does not exist. The guest makes it, with one of the next three, between its runs."""
_COUNT, _SAMPLE, _REPORT = range(3)
_WINDOWS, _WINDOW_INSTRUCTIONS = 200, 1000
_WAYS, _LINE_BYTES, _PAGE_LINES = 16, 64, 64


class Run(NamedTuple):
    engine: str
    path: str
    feed: peers.Arrays
    precision: str = "float32"


class Trace(NamedTuple):
    instructions: int
    missed_bytes: int
    windows: list[list[bytes]]
    """The machine code of each block of each window."""


def _plugin_text(cache_bytes: int, descriptor: int) -> str:
    """Each sampled block goes to the descriptor as its length and its words. A length of zero ends a window."""
    from llvmlite import ir

    from armlet.backends.neon.targets import TARGETS
    from armlet.backends.neon.vector.flow import Register, loop, when
    from armlet.backends.neon.vector.memory import Pointer
    from armlet.backends.neon.vector.staging import run_staged
    from armlet.backends.neon.vector.values import I32, I64, Value, as_value, builder, call, select

    module, word, sets = ir.Module(), ir.IntType(64), cache_bytes // _LINE_BYTES // _WAYS

    def variable(name: str, kind: ir.Type, value: object = None) -> ir.GlobalVariable:
        result = ir.GlobalVariable(module, kind, name)
        result.initializer = kind(value)
        return result

    def address(value: ir.Value) -> Value:
        return Value(builder().ptrtoint(value, word), I64)

    def pointer(at: Value, dtype: np.dtype = I64) -> Pointer:
        return Pointer(builder().inttoptr(at.ir, word.as_pointer()), dtype)

    def external(name: str, *arguments: Value | int) -> Value:
        return Value(call(name, word, *(as_value(x).ir for x in arguments)), I64)

    def define(body: Callable[..., None]) -> ir.Function:
        function = ir.Function(module, ir.FunctionType(word, [word] * body.__code__.co_argcount), body.__name__)
        entry, code = (ir.IRBuilder(function.append_basic_block()) for _ in range(2))
        entry.branch(code.block)
        code.ret(run_staged(body, code, TARGETS["portable"], [Value(x, I64) for x in function.args]))
        return function

    variable("qemu_plugin_version", ir.IntType(32), 4)
    text = bytearray(b"traced %ld %ld %ld\n\0")
    message, zero = variable("message", ir.ArrayType(ir.IntType(8), len(text)), text), variable("zero", word, 0)
    words, cache = variable("state", ir.ArrayType(word, 6)), variable("cache", ir.ArrayType(word, sets * _WAYS))
    traced, executed, period, next_window, in_window, misses = range(6)

    def thread(cpu: Value) -> Value:
        """Never zero, which stands for no thread."""
        return (cpu & 0xFFFF) + 1

    @define
    def on_block(cpu: Value, block: Value) -> None:
        state = pointer(address(words))
        for _ in when(thread(cpu).equals(state[traced])):
            length = pointer(block, I32).load().to(I64)
            state[executed] += length
            for _ in when((state[period] > 0) & (state[executed] >= state[next_window])):
                external("write", descriptor, block, 4 + 4 * length)
                state[in_window] += length
                for _ in when(state[in_window] >= _WINDOW_INSTRUCTIONS):
                    external("write", descriptor, address(zero), 4)
                    state[in_window] = as_value(0)
                    state[next_window] += state[period]

    @define
    def on_access(cpu: Value, info: Value, at: Value) -> None:
        state = pointer(address(words))
        for _ in when(thread(cpu).equals(state[traced])):
            # A large cache is indexed by physical address, so pages land in it at random.
            line = at / _LINE_BYTES
            page = (line / _PAGE_LINES * (0x9E3779B97F4A7C15 - 2**64)) >> 32 & 0xFFFFFFFF
            ways = pointer(address(cache)) + (page * _PAGE_LINES + line % _PAGE_LINES) % sets * _WAYS
            for _ in when(ways[0].differs(line)):
                # The line moves to the front, and those that were ahead of it move back.
                moving, found = Register(line), Register(line.differs(line))
                for way in loop(0, _WAYS, unroll=_WAYS):
                    held = ways[way]
                    ways[way] = select(found.get(), held, moving.get())
                    moving.set(held)
                    found.set(found.get() | held.equals(line))
                state[misses] += (~found.get()).to(I64)

    @define
    def on_translation(plugin: Value, translated: Value) -> None:
        length = external("qemu_plugin_tb_n_insns", translated)
        block = external("malloc", 4 + 4 * length)
        pointer(block, I32).store(length.to(I32))
        for i in loop(0, length):
            instruction = external("qemu_plugin_tb_get_insn", translated, i)
            external("qemu_plugin_insn_data", instruction, block + 4 + 4 * i, 4)
            external("qemu_plugin_register_vcpu_mem_cb", instruction, address(on_access), 0, 3, 0)  # reads and writes
        external("qemu_plugin_register_vcpu_tb_exec_cb", translated, address(on_block), 0, block)

    @define
    def on_system_call(plugin: Value, cpu: Value, number: Value, step: Value) -> None:
        state = pointer(address(words))
        for _ in when(number.equals(_MARK)):
            for _ in when(step.equals(_REPORT)):
                external("write", descriptor, address(zero), 4)
                end = external("lseek", descriptor, 0, os.SEEK_CUR)
                arguments = [address(message), state[executed], state[misses] * _LINE_BYTES, end]
                printf = ir.Function(module, ir.FunctionType(word, [word], var_arg=True), "dprintf")
                builder().call(printf, [word(2), *(x.ir for x in arguments)])
            state[period] = select(step.equals(_SAMPLE), state[executed] / _WINDOWS + 1, as_value(0))
            state[next_window] = state[period] / 2
            state[traced] = select(step.equals(_REPORT), 0, thread(cpu))
            state[executed] = state[misses] = state[in_window] = as_value(0)

    @define
    def qemu_plugin_install(plugin: Value) -> None:
        external("qemu_plugin_register_vcpu_tb_trans_cb", plugin, address(on_translation))
        external("qemu_plugin_register_vcpu_syscall_cb", plugin, address(on_system_call))

    return str(module)


def _plugin(folder: Path, cache_bytes: int, descriptor: int) -> Path:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(reloc="pic", codemodel="small")
    (folder / "trace.o").write_bytes(machine.emit_object(llvm.parse_assembly(_plugin_text(cache_bytes, descriptor))))
    subprocess.run(["ld", "-shared", "-Bsymbolic", "-o", "trace.so", "trace.o"], cwd=folder, check=True)
    return folder / "trace.so"


def _windows(data: bytes) -> list[list[bytes]]:
    windows: list[list[bytes]] = [[]]
    at = 0
    while at < len(data):
        size = 4 * int.from_bytes(data[at : at + 4], "little")
        if size:
            windows[-1].append(data[at + 4 : at + 4 + size])
        else:
            windows.append([])
        at += 4 + size
    return [window for window in windows if window]


def trace(sysroot: str, emulator: str, core: str, cache_bytes: int, runs: Sequence[Run]) -> list[Trace]:
    """All in one emulated process, which is slow to start. armlet's paths are those of compiled files."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as blocks:
        request, plugin = Path(name, "request"), _plugin(Path(name), cache_bytes, blocks.fileno())
        request.write_bytes(pickle.dumps([tuple(run) for run in runs]))
        done = subprocess.run(
            [f"{sysroot}/bin/python", "-m", __spec__.name, request],
            env=os.environ | {"QEMU_CPU": core, "QEMU": f"{emulator} -plugin {plugin}"},
            pass_fds=[blocks.fileno()],
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"the emulated process ended with status {done.returncode}:\n{done.stderr}")
        blocks.seek(0)
        return [
            Trace(int(executed), int(missed), _windows(blocks.read(int(end) - blocks.tell())))
            for executed, missed, end in re.findall(r"traced (\d+) (\d+) (\d+)", done.stderr)
        ]


def _guest(request: str) -> None:
    """The first run sets the engine up, the second counts and warms the cache, and the third is sampled."""
    mark = ctypes.CDLL(None).syscall
    for engine, path, feed, precision in pickle.loads(Path(request).read_bytes()):
        run = peers.start(engine, path, 1, ("neon",), True, precision)
        for step in (_COUNT, _SAMPLE, _REPORT):
            run(feed)
            mark(_MARK, step)


if __name__ == "__main__":
    _guest(sys.argv[1])
