"""From a kernel to LLVM's text, through numba but not its code generator, which only knows the host.

numba compiles a kernel's loop nest with its staged functions left as calls. That takes most of the time, and serves
every specialisation of the kernel: each only adds its own staged functions, and an entry that reads its frame.
"""

import dataclasses
import functools
import inspect
from collections import namedtuple
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler, compiler_lock, registry

from armlet.backends.neon.kernels.base import Field, Staged, Unit
from armlet.backends.neon.program import SLOT_BITS
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.memory import Pointer
from armlet.backends.neon.vector.staging import as_intrinsic, run_staged
from armlet.backends.neon.vector.values import EMITTER, I64, Emitter, Value

_WORD, _POINTER = ir.IntType(64), ir.PointerType()
_ARGUMENTS = tuple(map(Field, ("frame", "bases", "first", "last")))


class _KeptModule(codegen.JITCodeLibrary):
    """Stops numba before it hands the module to the host's LLVM, which aborts on a foreign instruction."""

    def add_ir_module(self, ir_module: ir.Module) -> None:
        self.module = ir_module


class _LoopNest(NamedTuple):
    text: str
    name: str
    kind: ir.FunctionType
    """In numba's convention: (result, exception, *frame)."""
    returns: bool


@dataclasses.dataclass(frozen=True)
class _Outline:
    """A kernel's function, which equals any other that numba would compile to the same loop nest."""

    function: Any = dataclasses.field(compare=False)
    code: CodeType
    integers: tuple[int, ...]
    """Those that it closes over."""


@functools.cache
def _frame_type(fields: tuple[Field, ...]) -> Any:
    kinds = [types.CPointer(numba.from_dtype(np.dtype(x.dtype))) if x.dtype else types.int64 for x in fields]
    names = namedtuple("Frame", ["decoded", *(field.name for field in fields)])  # type: ignore[misc]
    return types.NamedTuple([types.voidptr, *kinds], names)


@functools.cache
def _compile_loop_nest(outline: _Outline, fields: tuple[Field, ...], target: Target) -> _LoopNest:
    def outlined(name: str, staged: Staged) -> CellType:
        def emit(builder: ir.IRBuilder, words: list[ir.Value]) -> ir.Value:
            kind = ir.FunctionType(_WORD, [word.type for word in words])
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"staged.{name}"), words)

        return CellType(as_intrinsic(staged.function, emit))

    cells = [
        outlined(name, value) if isinstance(value, Staged) else CellType(value)
        for name, value in _closure(outline.function).items()
    ]
    function = FunctionType(outline.code, outline.function.__globals__, closure=tuple(cells))
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt, flags.error_model = False, "numpy"
    cpu = registry.cpu_target
    library = _KeptModule(cpu.target_context.codegen(), function.__name__)
    token = EMITTER.set(Emitter(None, target))
    try:
        arguments = (_frame_type(fields),)
        result = compiler.compile_extra(
            cpu.typing_context, cpu.target_context, function, arguments, None, flags, {}, library
        )
    finally:
        EMITTER.reset(token)
    body = library.module.get_global(result.fndesc.llvm_func_name)
    body.attributes.add("alwaysinline")
    return _LoopNest(str(library.module), body.name, body.function_type, result.signature.return_type != types.none)


def _closure(function: Any) -> dict[str, Any]:
    cells = function.__closure__ or ()
    return {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, cells, strict=True)}


@compiler_lock.global_compiler_lock
def llvm_modules(unit: Unit, symbol: str) -> tuple[str, str]:
    """Two modules that together define `int64 symbol(frame, bases, first, last)`, and need nothing of numba's."""
    function, fields = unit.kernel.build(unit.target), _ARGUMENTS + unit.fields
    closure = _closure(function)
    named = tuple(field._replace(fixed=None) for field in fields if field.name in function.__code__.co_names)
    integers = tuple(value for value in closure.values() if isinstance(value, int))
    nest = _compile_loop_nest(_Outline(function, function.__code__, integers), named, unit.target)
    module = ir.Module()
    _add_entry(module, symbol, fields, nest, [field.name for field in named])
    for name, staged in closure.items():
        if isinstance(staged, Staged):
            _add_staged(module, name, staged.function, fields, unit.target)
    return nest.text, str(module)


def _add_staged(
    module: ir.Module, name: str, function: Callable[..., Any], fields: Sequence[Field], target: Target
) -> None:
    integers = len(inspect.signature(function).parameters) - 1
    definition = ir.Function(module, ir.FunctionType(_WORD, [_POINTER, *[_WORD] * integers]), f"staged.{name}")
    definition.attributes.add("alwaysinline")
    builder = ir.IRBuilder(definition.append_basic_block())

    def member(position: int, field: Field) -> Pointer | Value | int:
        if field.fixed is not None:
            return field.fixed
        place = builder.gep(definition.args[0], [_WORD(position)], source_etype=_WORD)
        word = builder.load(place, typ=_POINTER if field.dtype else _WORD)
        return Pointer(word, field.dtype) if field.dtype else Value(word, I64)

    frame = SimpleNamespace(**{field.name: member(position, field) for position, field in enumerate(fields)})
    body = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    builder.ret(run_staged(function, builder, target, [frame, *(Value(word, I64) for word in definition.args[1:])]))


def _add_entry(module: ir.Module, symbol: str, fields: Sequence[Field], nest: _LoopNest, named: Sequence[str]) -> None:
    """Read the frame once, into memory that LLVM turns into registers, and call the loop nest."""
    entry = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * 4), symbol)
    entry.attributes.add("nounwind")
    # A loop must stay a loop: a call to memcpy would cost more than the few bytes that it often moves.
    set.add(entry.attributes, '"no-builtins"')
    entry.attributes._known = entry.attributes._known | {'"no-builtins"'}
    builder = ir.IRBuilder(entry.append_basic_block())
    result, exception, decoded = (Pointer(builder.alloca(_WORD, size), I64).ir for size in (1, 1, len(fields)))
    frame, bases = (builder.inttoptr(address, _POINTER) for address in entry.args[:2])

    def word_at(table: ir.Value, position: ir.Value) -> ir.Value:
        return builder.load(builder.gep(table, [position], source_etype=_WORD), typ=_WORD)

    members = {field.name: word for field, word in zip(_ARGUMENTS, entry.args, strict=True)}
    members |= {field.name: _WORD(field.fixed) for field in fields if field.fixed is not None}
    for position, field in enumerate([field for field in fields if field.name not in members]):
        word = word_at(frame, _WORD(position))
        if field.dtype:
            base = word_at(bases, builder.and_(word, _WORD((1 << SLOT_BITS) - 1)))
            word = builder.inttoptr(builder.add(base, builder.ashr(word, _WORD(SLOT_BITS))), _POINTER)
        if field.name == "only_if":
            with builder.if_then(builder.icmp_signed("==", builder.load(word, typ=_WORD), _WORD(0))):
                builder.ret(_WORD(0))
        members[field.name] = word
    for position, field in enumerate(fields):
        builder.store(members[field.name], Pointer(builder.gep(decoded, [_WORD(position)], source_etype=_WORD), I64).ir)
    builder.call(
        ir.Function(module, nest.kind, nest.name), [result, exception, decoded, *(members[name] for name in named)]
    )
    builder.ret(builder.load(result, typ=_WORD) if nest.returns else _WORD(0))
