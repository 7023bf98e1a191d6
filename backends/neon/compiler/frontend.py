"""From a kernel's function to its loop nest, through numba but not its code generator, which only knows the host.

The staged functions are left as calls. This is the only module that imports numba.
"""

import inspect
from collections import namedtuple
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler, compiler_lock, registry
from numba.extending import intrinsic

from armlet.backends.neon.compiler.nests import LoopNest, closure_of, named_fields
from armlet.backends.neon.kernels.base import Field, Staged, Unit
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.staging import Inlined, run_staged
from armlet.backends.neon.vector.values import I64, Value

_WORD = ir.IntType(64)


class _KeptModule(codegen.JITCodeLibrary):
    """Stops numba before it hands the module to the host's LLVM, which aborts on a foreign instruction."""

    def add_ir_module(self, ir_module: ir.Module) -> None:
        self.module = ir_module


@compiler_lock.global_compiler_lock
def loop_nest(unit: Unit) -> LoopNest:
    written: Any = unit.kernel.build(unit.target)
    cells = [CellType(_for_numba(name, value, unit.target)) for name, value in closure_of(written).items()]
    function = FunctionType(written.__code__, written.__globals__, closure=tuple(cells))
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt, flags.error_model = False, "numpy"
    cpu, arguments = registry.cpu_target, (_frame_type(named_fields(written, unit)),)
    library = _KeptModule(cpu.target_context.codegen(), function.__name__)
    result = compiler.compile_extra(
        cpu.typing_context, cpu.target_context, function, arguments, None, flags, {}, library
    )
    body = library.module.get_global(result.fndesc.llvm_func_name)
    body.attributes.add("alwaysinline")
    return LoopNest(str(library.module), body.name, result.signature.return_type != types.none)


def _frame_type(fields: tuple[Field, ...]) -> Any:
    kinds = [types.CPointer(numba.from_dtype(np.dtype(x.dtype))) if x.dtype else types.int64 for x in fields]
    names = namedtuple("Frame", ["decoded", *(field.name for field in fields)])  # type: ignore[misc]
    return types.NamedTuple([types.voidptr, *kinds], names)


def _for_numba(name: str, value: Any, target: Target) -> Any:
    """What a kernel closes over, with the vocabulary's functions as numba's intrinsics."""

    def call(builder: ir.IRBuilder, words: list[ir.Value]) -> ir.Value:
        kind = ir.FunctionType(_WORD, [word.type for word in words])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"staged.{name}"), words)

    def inline(builder: ir.IRBuilder, words: list[ir.Value]) -> ir.Value:
        return run_staged(value.function, builder, target, [Value(word, I64) for word in words])

    if isinstance(value, Staged | Inlined):
        return _intrinsic(value.function, call if isinstance(value, Staged) else inline)
    if not isinstance(value, ModuleType):
        return value
    module = ModuleType(value.__name__)
    vars(module).update(
        {key: _for_numba(key, x, target) if isinstance(x, Inlined) else x for key, x in vars(value).items()}
    )
    return module


def _intrinsic(function: Callable[..., Any], emit: Callable[[ir.IRBuilder, list[ir.Value]], ir.Value]) -> Any:
    """Something that numba can call as it would `function`. A frame is passed as the address of its decoded fields."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        words = [
            builder.extract_value(x, 0)
            if isinstance(kind, types.BaseTuple)
            else context.cast(builder, x, kind, types.int64)
            for kind, x in zip(signature.args, values, strict=True)
        ]
        return emit(builder, words)

    def typer(context: Any, *kinds: Any) -> Any:
        return types.int64(*map(types.unliteral, kinds)), lower

    parameters = [inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    parameters += inspect.signature(function).parameters.values()
    typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return intrinsic(typer)
