"""From a kernel to object code or assembly, for any target. Run as a module, it serves a parent process."""

import functools
import pickle
import sys

from llvmlite import binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from armlet.backends.neon.compiler import errata
from armlet.backends.neon.compiler.frontend import llvm_modules
from armlet.backends.neon.kernels.base import Unit
from armlet.backends.neon.targets import HOST_ARCH, Target
from armlet.errors import UnsupportedError


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    is_native = (target.arch, target.system) == (HOST_ARCH, sys.platform)
    triple = llvm.get_process_triple() if is_native else f"{target.arch}-unknown-linux-gnu"
    features = ",".join(filter(None, [target.features, errata.FEATURE if errata.applies_to(target) else ""]))
    return llvm.Target.from_triple(triple).create_target_machine(
        target.cpu, features, opt=2, reloc="pic", codemodel="small"
    )


def _optimized(unit: Unit, symbol: str) -> llvm.ModuleRef:
    machine = _machine(unit.target)
    module, specialised = (llvm.parse_assembly(text) for text in llvm_modules(unit, symbol))
    for part in (module, specialised):
        part.triple, part.data_layout = machine.triple, str(machine.target_data)
    module.link_in(specialised)
    for value in (*module.functions, *module.global_variables):
        if value.name != symbol and not value.is_declaration:
            value.linkage = "internal"
    # The kernels are vectorised and unrolled as they should be already.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    # LLVM 22's vector-combine pass aborts the process on some kernels, and none needs it. The switch is global, so it
    # is only set while the program's own use of numba is locked out.
    with global_compiler_lock:
        llvm.set_option("armlet", "-disable-vector-combine=true")
        try:
            passes.getModulePassManager().run(module, passes)
        finally:
            llvm.set_option("armlet", "-disable-vector-combine=false")
    return module


def object_code(unit: Unit, symbol: str) -> bytes:
    return _emitted(_optimized(unit, symbol), unit.target)


def _emitted(module: llvm.ModuleRef, target: Target) -> bytes:
    machine = _machine(target)
    if not errata.applies_to(target):
        return machine.emit_object(module)
    for shift in errata.SHIFTS:
        placed = llvm.parse_assembly(errata.page_start(shift))
        placed.triple, placed.data_layout = module.triple, module.data_layout
        placed.link_in(module, preserve=True)
        code = machine.emit_object(placed)
        if not errata.has_adrp_at_page_end(code):
            return code
    raise UnsupportedError("a kernel has no place in a page that is safe from the Cortex-A53's erratum 843419")


def assembly(unit: Unit) -> str:
    return _machine(unit.target).emit_assembly(_optimized(unit, type(unit.kernel).__name__))


def serve() -> None:
    """Answer each (unit, symbol) on standard input with its object code. An empty one first says "ready"."""
    answer = b""
    while True:
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        answer = object_code(*pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    serve()
