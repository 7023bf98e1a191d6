"""What the launcher needs beyond vectors: words at raw addresses, atomics, and calls out."""

from typing import Any

from llvmlite import ir

from armlet.backends.neon.vector.staging import inlined
from armlet.backends.neon.vector.values import BOOL, I64, Value, builder, call, target

_WORD = ir.IntType(64)


def _word_at(address: Value) -> ir.Value:
    return builder().inttoptr(address.ir, _WORD.as_pointer())


@inlined
def read(address: Value) -> Value:
    return Value(builder().load(_word_at(address)), I64)


@inlined
def write(address: Value, word: Value) -> None:
    builder().store(word.ir, _word_at(address))


# Every atomic is sequentially consistent. That is acquire and release on Arm, and it also orders a store before a
# later load, which a worker that goes to sleep and the caller that wakes it depend on.
@inlined
def atomic_read(address: Value) -> Value:
    return Value(builder().load_atomic(_word_at(address), "seq_cst", 8), I64)


@inlined
def atomic_write(address: Value, word: Value) -> None:
    builder().store_atomic(word.ir, _word_at(address), "seq_cst", 8)


@inlined
def atomic_add(address: Value, amount: Value) -> Value:
    """Gives the sum."""
    return Value(builder().atomic_rmw("add", _word_at(address), amount.ir, "seq_cst"), I64) + amount


@inlined
def exchange_if(address: Value, expected: Value, word: Value) -> Value:
    outcome = builder().cmpxchg(_word_at(address), expected.ir, word.ir, "seq_cst")
    return Value(builder().extract_value(outcome, 1), BOOL)


@inlined
def pause() -> None:
    if target().family == "x86":
        call("llvm.x86.sse2.pause", ir.VoidType())
    elif target().family == "arm":  # `yield` takes no time on most cores; a barrier does
        call("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))


@inlined
def invoke(function: Value, a: Value, b: Value, c: Value, d: Value) -> Value:
    """Call another kernel by its address."""
    pointer = builder().inttoptr(function.ir, ir.FunctionType(_WORD, [_WORD] * 4).as_pointer())
    return Value(builder().call(pointer, [a.ir, b.ir, c.ir, d.ir]), I64)


def external(name: str) -> Any:
    """A function of the C library or of Python that takes up to three words, and ignores those it has no use for."""
    return inlined(lambda a, b, c: Value(call(name, _WORD, a.ir, b.ir, c.ir), I64))
