"""The table from ONNX operators to the functions that turn them into layers."""

from __future__ import annotations

import reprlib
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from armlet.errors import ModelError, expect
from armlet.graph import Graph
from armlet.importers.converters import Function, parameters

Converter = Callable[..., Any]

OLDEST_OPSET, NEWEST_OPSET = 7, 29

CONVERTERS: defaultdict[str, dict[int, Converter]] = defaultdict(dict)
"""For each operator, its converters by the first opset that each serves. Other domains prefix the name with theirs."""

EXPANDED = frozenset(
    {
        *("AffineGrid", "Attention", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU"),
        *("GroupedMatMul", "HammingWindow", "HannWindow", "LinearAttention", "LogCumSumExp"),
        *("Mish", "NegativeLogLikelihoodLoss", "Pack"),
        *("SoftmaxCrossEntropyLoss", "Softsign", "SwiGLU", "Swish", "ThresholdedRelu", "Unpack"),
    }
)
"""Operators that run as the functions that the standard defines them by, unless a converter gives their outputs.

A body works in its input's type, so an operator that does arithmetic on integers needs a converter instead.
"""

_FOR_ONE_CPU = (
    "ONNX Runtime's optimiser laid this file out for one machine; load the original model, or save it again with"
    " ORT_ENABLE_EXTENDED"
)
_FOREIGN_DOMAINS = {
    "com.microsoft.nchwc": _FOR_ONE_CPU,
    "com.ms.internal.nhwc": _FOR_ONE_CPU,
    "ai.onnx.ml": (
        "it belongs to a classical model, such as scikit-learn's trees, and armlet runs neural networks; run it on"
        " ONNX Runtime or the library that trained it, or convert it to tensor operators with Hummingbird"
    ),
}

_ATTRIBUTE_TYPES: dict[str, tuple[str, Any, Any]] = {
    "int": ("an integer", int, None),
    "float": ("a number", int | float, None),
    "str": ("a string", str, None),
    "Ints": ("a list of integers", list | tuple, int),
    "Floats": ("a list of numbers", list | tuple, int | float),
    "Sequence[str]": ("a list of strings", list | tuple, str),
    "np.ndarray": ("a tensor", np.ndarray, None),
    "Graph": ("a graph", Graph, None),
}


def converts(*operators: str, since: int = 1) -> Callable[[Function], Function]:
    """Register a converter for these operators, from an opset on."""

    def register(function: Function) -> Function:
        for operator in operators:
            CONVERTERS[operator][since] = function
        return function

    return register


def find_converter(operator: str, opset: int) -> Converter | None:
    versions = CONVERTERS.get(operator, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def unhandled(attributes: Collection[str]) -> str:
    return f"armlet does not handle its attribute {', '.join(map(repr, sorted(attributes)))}" if attributes else ""


def refusal(operator: str, opset: int, attributes: dict[str, Any]) -> str:
    """Why an operator cannot run whatever its inputs are, or nothing."""
    if operator in EXPANDED:
        return ""
    converter = find_converter(operator, opset)
    if converter is None and operator not in CONVERTERS:
        domain = operator.rpartition(".")[0]
        return _FOREIGN_DOMAINS.get(domain, "armlet does not have it; armlet.register_operator adds one")
    if converter is None:
        reason = f"armlet has it from opset {min(CONVERTERS[operator])}, and the model uses opset {opset}"
    else:
        reason = unhandled(attributes.keys() - parameters(converter)[1].keys())
    if reason and opset < OLDEST_OPSET and "." not in operator:
        reason += f"; opsets before {OLDEST_OPSET} are only partly supported, and onnx.version_converter upgrades them"
    return reason


def check_attributes(converter: Converter, attributes: dict[str, Any]) -> None:
    """Each attribute must have the type that the converter annotates it with."""
    for name, parameter in parameters(converter)[1].items():
        if name not in attributes:
            expect(parameter.default is not parameter.empty, f"the attribute {name!r}", "none")
            continue
        description, kind, item = _ATTRIBUTE_TYPES[parameter.annotation.removesuffix(" | None")]
        value = attributes[name]
        if not isinstance(value, kind) or (item and not all(isinstance(entry, item) for entry in value)):
            raise ModelError(f"expected the attribute {name!r} to be {description}, got {reprlib.repr(value)}")
