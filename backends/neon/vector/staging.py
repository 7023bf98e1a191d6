"""Running a staged function: it runs at compile time, and emits its instructions in place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.values import EMITTER, I64, Emitter, as_value


class Inlined(NamedTuple):
    function: Callable[..., Any]


def inlined(function: Callable[..., Any]) -> Any:
    """Like `staged`, for a function of integers alone. It becomes a part of the loop nest."""
    return Inlined(function)


def run_staged(
    function: Callable[..., Any], builder: ir.IRBuilder, target: Target, arguments: Sequence[Any]
) -> ir.Value:
    token = EMITTER.set(Emitter(builder, target))
    try:
        result = function(*arguments)
        return as_value(0 if result is None else result).to(I64).ir
    finally:
        EMITTER.reset(token)
