"""Operators that the standard defines as functions of others. Only this and the reader need the onnx package."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper

from armlet.building.tracer import Tracer
from armlet.errors import ModelError, expect
from armlet.graph import Tensor, numbered
from armlet.graph.sizes import is_symbolic
from armlet.importers.imported import Imported
from armlet.importers.onnx.common import type_code, widened
from armlet.importers.onnx.nodes import NodeReader, Scope
from armlet.importers.onnx.tensors import Weights


def expand(net: Tracer, op: Imported, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """A function of float16 tensors runs in float32, since the casts in its body would round its constants."""
    if {x.dtype.name for x in inputs if x and x.info.is_real} == {"float16"}:
        outputs = expand(net, op, [x and widened(net, x) for x in inputs])
        return [net.cast(y, np.float16) if y.info.is_real else y for y in outputs]
    schema: Any = defs.get_schema(op.operator, op.version)
    expect(schema.min_input <= len(inputs) <= schema.max_input, f"{schema.min_input} or more inputs", len(inputs))
    expect(len(net.like) <= schema.max_output, f"at most {schema.max_output} outputs", len(net.like))
    for formal, x in zip(schema.inputs, inputs, strict=False):
        expect(x is not None or formal.option != formal.option.Single, f"the input {formal.name}", "none")
    node = helper.make_node(
        op.operator,
        ["" if x is None else f"input{i}" for i, x in enumerate(inputs)],
        [f"output{i}" for i in range(max(len(net.like), schema.min_output))],
    )
    for name, attribute in schema.attributes.items():
        if name in op.attributes:
            given = helper.make_attribute(name, op.attributes[name])
            kind = onnx.AttributeProto.AttributeType.Name(given.type)
            expect(kind == attribute.type.name, f"the attribute {name!r} to be of type {attribute.type.name}", kind)
            node.attribute.append(given)
        elif attribute.default_value.type:
            node.attribute.append(attribute.default_value)
        else:
            expect(not attribute.required, f"the attribute {name!r}", "none")
    scope, reader = Scope({"": op.version}), NodeReader(Weights(None, net.limits))
    arguments = [() if x is None else (Tensor(x.info),) for x in inputs]
    results = reader.call(_body(schema, node, inputs), arguments, {a.name: a for a in node.attribute}, "", scope)
    reader.raise_refusals()
    scope.graph.inputs = numbered(value[0] for value in arguments if value)
    scope.graph.outputs = numbered(value[0] for value in results[: len(node.output)])
    return net.inline(scope.graph.pruned(), [x for x in inputs if x is not None])


def _type_of(x: Tensor) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(type_code(x.dtype), [None if is_symbolic(n) else n for n in x.shape])


def _body(schema: Any, node: onnx.NodeProto, inputs: Sequence[Tensor | None]) -> onnx.FunctionProto:
    if schema.has_function:
        return schema.function_body
    types = [onnx.TypeProto() if x is None else _type_of(x) for x in inputs]
    try:
        body = schema.get_context_dependent_function(node.SerializeToString(), [t.SerializeToString() for t in types])
    except (RuntimeError, defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(f"expected inputs and attributes that the standard allows, got {error!r}") from error
    function = onnx.FunctionProto.FromString(body)
    expect(function.output, "inputs and attributes that the standard allows", "others")
    return function
