"""The table from ONNX operators to the functions that turn them into layers."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from armlet.errors import ModelError

Converter = Callable[..., Any]
Function = TypeVar("Function", bound=Converter)

OLDEST_OPSET, NEWEST_OPSET = 7, 29

CONVERTERS: defaultdict[str, dict[int, Converter]] = defaultdict(dict)
"""For each operator, its converters by the first opset that each serves. Other domains prefix the name with theirs."""

EXPANDED = frozenset(
    {
        *("AffineGrid", "Attention", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU"),
        *("GroupedMatMul", "HammingWindow", "HannWindow", "LinearAttention", "LogCumSumExp"),
        *("MeanVarianceNormalization", "Mish", "NegativeLogLikelihoodLoss", "Pack", "RotaryEmbedding", "Shrink"),
        *("SoftmaxCrossEntropyLoss", "Softsign", "SwiGLU", "Swish", "ThresholdedRelu", "Unpack"),
    }
)
"""Operators that run as the functions that the standard defines them by."""


def converts(*operators: str, since: int = 1) -> Callable[[Function], Function]:
    """Register `function(net, *inputs, **attributes)`. Its keyword-only parameters are the attributes it handles."""

    def register(function: Function) -> Function:
        for operator in operators:
            CONVERTERS[operator][since] = function
        return function

    return register


def find_converter(operator: str, opset: int) -> Converter | None:
    versions = CONVERTERS.get(operator, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


@functools.cache
def parameters(converter: Converter) -> tuple[list[inspect.Parameter], dict[str, inspect.Parameter]]:
    """A converter's inputs and attributes."""
    _, *given = inspect.signature(converter).parameters.values()
    return [p for p in given if p.kind is not p.KEYWORD_ONLY], {p.name: p for p in given if p.kind is p.KEYWORD_ONLY}


def refusal(operator: str, opset: int, attributes: dict[str, Any]) -> str:
    """Why an operator cannot run whatever its inputs are, or nothing."""
    if operator in EXPANDED:
        return ""
    converter = find_converter(operator, opset)
    if converter is None and operator not in CONVERTERS:
        return "armlet does not have it; armlet.register_operator adds one"
    if converter is None:
        reason = f"armlet has it from opset {min(CONVERTERS[operator])}, and the model uses opset {opset}"
    elif unknown := sorted(attributes.keys() - parameters(converter)[1].keys()):
        reason = f"armlet does not handle its attribute {', '.join(map(repr, unknown))}"
    else:
        return ""
    if opset < OLDEST_OPSET and "." not in operator:
        reason += f"; opsets before {OLDEST_OPSET} are only partly supported, and onnx.version_converter upgrades them"
    return reason


@contextmanager
def malformed(what: str) -> Iterator[None]:
    """A file can put a value of any type or length anywhere. Whatever Python makes of that is the file's error."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, MemoryError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"expected {what}, got a malformed one: {error!r}") from error
