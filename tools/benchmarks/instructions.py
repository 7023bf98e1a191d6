"""Count the aarch64 instructions of one single-threaded inference under emulation, beside the format's own runtime.

    python -m armlet.tools.benchmarks.instructions SYSROOT QEMU CORE MODEL...

SYSROOT comes from .ci/make-sysroot, with armlet and the peers in it. QEMU is an emulator that takes plugins, such as
conda-forge's qemu-execve-aarch64. A count knows nothing of caches or of instruction order: it is not a time.
"""

import ctypes
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import armlet
from armlet.tools import peers

_MARK = 4242
"""A system call that does not exist. At each, the plugin prints the thread's count since the one before."""


def _plugin(folder: Path) -> Path:
    """Written through llvmlite, like all of armlet's native code, and linked by the system's linker."""
    from llvmlite import binding as llvm
    from llvmlite import ir

    module, word = ir.Module(), ir.IntType(64)

    def variable(name: str, kind: ir.Type, value: object) -> ir.GlobalVariable:
        result = ir.GlobalVariable(module, kind, name)
        result.initializer = kind(value)
        return result

    def define(name: str, arguments: int) -> tuple[ir.IRBuilder, tuple[ir.Value, ...]]:
        function = ir.Function(module, ir.FunctionType(word, [word] * arguments), name)
        return ir.IRBuilder(function.append_basic_block()), function.args

    def call(code: ir.IRBuilder, name: str, *arguments: ir.Value | int) -> ir.Value:
        values = [word(x) if isinstance(x, int) else x if x.type == word else code.ptrtoint(x, word) for x in arguments]
        return code.call(ir.Function(module, ir.FunctionType(word, [word] * len(values), var_arg=True), name), values)

    variable("qemu_plugin_version", ir.IntType(32), 4)
    counters, line = variable("counters", word, 0), b"instructions %ld\n\0"
    message = variable("message", ir.ArrayType(ir.IntType(8), len(line)), bytearray(line))

    on_block, (_, block) = define("on_block", 2)
    size = call(on_block, "qemu_plugin_tb_n_insns", block)
    call(on_block, "qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu", block, 0, on_block.load(counters), 0, size)
    on_block.ret(word(0))

    on_call, (_, cpu, number) = define("on_call", 3)
    with on_call.if_then(on_call.icmp_signed("==", number, word(_MARK))):
        call(on_call, "dprintf", 2, message, call(on_call, "qemu_plugin_u64_get", on_call.load(counters), 0, cpu))
        call(on_call, "qemu_plugin_u64_set", on_call.load(counters), 0, cpu, 0)
    on_call.ret(word(0))

    install, (plugin,) = define("qemu_plugin_install", 1)
    install.store(call(install, "qemu_plugin_scoreboard_new", 8), counters)
    call(install, "qemu_plugin_register_vcpu_tb_trans_cb", plugin, on_block.function)
    call(install, "qemu_plugin_register_vcpu_syscall_cb", plugin, on_call.function)
    install.ret(word(0))

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(reloc="pic", codemodel="small")
    (folder / "count.o").write_bytes(machine.emit_object(llvm.parse_assembly(str(module))))
    subprocess.run(["ld", "-shared", "-o", "count.so", "count.o"], cwd=folder, check=True)
    return folder / "count.so"


def _guest(engine: str, path: str, compiled: str) -> None:
    import numpy as np

    from armlet.tools.feeds import random_array

    feed = {
        info.name: random_array(info, np.random.default_rng(0)) for info in armlet.load(compiled, trusted=True).inputs
    }
    run = peers.start(engine, compiled if engine == "armlet" else path, 1, ("neon",), trusted=True)
    mark = ctypes.CDLL(None).syscall
    for _ in range(2):
        run(feed)
        mark(_MARK)


def main(sysroot: str, emulator: str, core: str, *paths: str) -> None:
    print("| Model | armlet | Peer | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"QEMU_CPU": core, "QEMU": f"{emulator} -plugin {_plugin(Path(folder))}"}
        compiled = Path(folder, "model.armlet")
        for path in paths:
            armlet.compile(path, compiled, target=core)  # compiling under emulation is far slower
            counts = []
            for engine in ("armlet", "litert" if path.endswith(".tflite") else "onnxruntime"):
                command = [f"{sysroot}/bin/python", "-m", __spec__.name, "--guest", engine, path, str(compiled)]
                log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
                counts.append(int(re.findall(r"instructions (\d+)", log)[-1]) / 1e6)
            ratios.append(counts[1] / counts[0])
            print(f"| {Path(path).name} | {counts[0]:.3g} | {counts[1]:.3g} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nMillions of instructions. Ratio: geometric mean {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    _guest(*sys.argv[2:]) if sys.argv[1] == "--guest" else main(*sys.argv[1:])
