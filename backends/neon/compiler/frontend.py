"""From a kernel to LLVM's text, through numba but not its code generator, which only knows the host."""

import contextvars
import functools
import inspect
from collections import namedtuple
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, compiler_lock, registry
from numba.extending import intrinsic

from armlet.backends.neon.kernels.base import Field, Unit
from armlet.backends.neon.program import SLOT_BITS
from armlet.backends.neon.vector.memory import Pointer
from armlet.backends.neon.vector.values import EMITTER, I64, Emitter, Value, as_value

_WORD = ir.IntType(64)
_ARGUMENTS = tuple(map(Field, ("frame", "bases", "first", "last")))
_UNIT: contextvars.ContextVar[Unit] = contextvars.ContextVar("unit")


def as_intrinsic(function: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        unit = _UNIT.get()
        token = EMITTER.set(Emitter(builder, unit.target))
        try:
            arguments = [
                _staged_frame(builder, value, unit)
                if isinstance(kind, types.BaseTuple)
                else Value(context.cast(builder, value, kind, types.int64), I64)
                for kind, value in zip(signature.args, values, strict=True)
            ]
            result = function(*arguments)
            return as_value(0 if result is None else result).to(I64).ir
        finally:
            EMITTER.reset(token)

    def typer(context: Any, *kinds: Any) -> Any:
        return types.int64(*map(types.unliteral, kinds)), emit

    parameters = [inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    parameters += inspect.signature(function).parameters.values()
    typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return intrinsic(typer)


def _staged_frame(builder: ir.IRBuilder, aggregate: ir.Value, unit: Unit) -> SimpleNamespace:
    def member(position: int, field: Field) -> Pointer | Value | int:
        if field.fixed is not None:
            return field.fixed
        value = builder.extract_value(aggregate, position)
        return Pointer(value, field.dtype) if field.dtype else Value(value, I64)

    return SimpleNamespace(**{field.name: member(i, field) for i, field in enumerate(_ARGUMENTS + unit.fields)})


@functools.cache
def _frame_type(members: tuple[tuple[str, str | None], ...]) -> Any:
    def kind(dtype: str | None) -> Any:
        held = "uint16" if dtype == "float16" else dtype
        return types.CPointer(numba.from_dtype(np.dtype(held))) if held else types.int64

    names = namedtuple("Frame", [name for name, _ in members])  # type: ignore[misc]
    return types.BaseTuple.from_types([kind(dtype) for _, dtype in members], names)


class _KeptModule(codegen.JITCodeLibrary):
    """Stops numba before it hands the module to the host's LLVM, which aborts on a foreign instruction."""

    def add_ir_module(self, ir_module: ir.Module) -> None:
        self.module = ir_module


@compiler_lock.global_compiler_lock
def llvm_text(unit: Unit, symbol: str) -> str:
    """A module that exports `int64 symbol(frame, bases, first, last)` and needs nothing of numba's."""
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt, flags.error_model = False, "numpy"
    cpu = registry.cpu_target
    library = _KeptModule(cpu.target_context.codegen(), symbol)
    frame = _frame_type(tuple((field.name, field.dtype) for field in _ARGUMENTS + unit.fields))
    token = _UNIT.set(unit)
    try:
        function = unit.kernel.build(unit.target)
        result = compiler.compile_extra(
            cpu.typing_context, cpu.target_context, function, (frame,), None, flags, {}, library
        )
    finally:
        _UNIT.reset(token)
    module = library.module
    for value in module.global_values:
        if not isinstance(value, ir.Function) or not value.is_declaration:
            value.linkage = "internal"
    body = module.get_global(result.fndesc.llvm_func_name)
    body.attributes.add("alwaysinline")
    _add_entry(module, symbol, body, unit, returns=result.signature.return_type != types.none)
    return str(module)


def _add_entry(module: ir.Module, symbol: str, body: ir.Function, unit: Unit, returns: bool) -> None:
    """Read the frame once, and call the body in numba's convention: (result, exception, *members)."""
    entry = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * 4), symbol)
    entry.attributes.add("nounwind")
    # A loop must stay a loop: a call to memcpy would cost more than the few bytes that it often moves.
    set.add(entry.attributes, '"no-builtins"')
    entry.attributes._known = entry.attributes._known | {'"no-builtins"'}
    builder = ir.IRBuilder(entry.append_basic_block())
    frame, bases = (builder.inttoptr(address, _WORD.as_pointer()) for address in entry.args[:2])
    result, exception = (builder.alloca(parameter.type.pointee) for parameter in body.args[:2])
    members, passed = list(entry.args), 0
    for field, parameter in zip(unit.fields, body.args[2 + len(_ARGUMENTS) :], strict=True):
        if field.fixed is not None:
            members.append(_WORD(field.fixed))
            continue
        word = builder.load(builder.gep(frame, [_WORD(passed)]))
        passed += 1
        if field.dtype:
            base = builder.load(builder.gep(bases, [builder.and_(word, _WORD((1 << SLOT_BITS) - 1))]))
            word = builder.inttoptr(builder.add(base, builder.ashr(word, _WORD(SLOT_BITS))), parameter.type)
        if field.name == "only_if":
            with builder.if_then(builder.icmp_signed("==", builder.load(word), _WORD(0))):
                builder.ret(_WORD(0))
        members.append(word)
    builder.call(body, [result, exception, *members])
    builder.ret(builder.load(result) if returns else _WORD(0))
