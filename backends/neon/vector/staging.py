"""Calling the vocabulary from numba: a staged function runs at compile time, and emits its instructions in place."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.values import EMITTER, I64, Emitter, as_value


def as_intrinsic(function: Callable[..., Any], emit: Callable[[ir.IRBuilder, list[ir.Value]], ir.Value]) -> Any:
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


def run_staged(
    function: Callable[..., Any], builder: ir.IRBuilder, target: Target, arguments: Sequence[Any]
) -> ir.Value:
    token = EMITTER.set(Emitter(builder, target))
    try:
        result = function(*arguments)
        return as_value(0 if result is None else result).to(I64).ir
    finally:
        EMITTER.reset(token)
