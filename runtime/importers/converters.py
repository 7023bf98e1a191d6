"""What both formats' tables mean by a converter: a `function(net, *inputs, **attributes)` that adds layers.

Its positional parameters are the operator's inputs, of which those with a default are optional. Its keyword-only
parameters are the attributes that it handles. `net.like` holds the types that the file declares for the outputs.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from armlet.errors import expect
from armlet.graph import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


@functools.cache
def parameters(function: Callable[..., Any]) -> tuple[list[inspect.Parameter], dict[str, inspect.Parameter]]:
    """A converter's inputs and attributes."""
    _, *given = inspect.signature(function).parameters.values()
    return [p for p in given if p.kind is not p.KEYWORD_ONLY], {p.name: p for p in given if p.kind is p.KEYWORD_ONLY}


def check_inputs(function: Callable[..., Any], inputs: Sequence[Tensor | None]) -> None:
    positional, _ = parameters(function)
    named = [p for p in positional if p.kind is not p.VAR_POSITIONAL]
    for position, parameter in enumerate(named):
        given = position < len(inputs) and inputs[position] is not None
        expect(given or parameter.default is None, f"a tensor for input {position} ({parameter.name})", "none")
    rest = positional[len(named) :]
    expect(rest or len(inputs) <= len(named), f"at most {len(named)} inputs", len(inputs))
    if rest and "None" not in str(rest[0].annotation):
        expect(all(inputs[len(named) :]), "a tensor for every input", "one left out")
