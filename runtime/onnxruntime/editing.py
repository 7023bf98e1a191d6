"""The changes that a session's options and feeds make to an ONNX file."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from armlet.onnxruntime.errors import InvalidArgument, InvalidProtobuf, NoSuchFile


def edited(source: str | os.PathLike[str] | bytes, values: Mapping[str, np.ndarray], fed: Collection[str]) -> bytes:
    """The model with new `values` for some initialisers, and without those that are `fed`, which become inputs."""
    try:
        if isinstance(source, str | os.PathLike):
            model = onnx.load_model(source, "protobuf", load_external_data=False)
        else:
            model = onnx.load_model_from_string(bytes(source))
        stored = model.graph.initializer
        for position, tensor in reversed(list(enumerate(stored))):
            if tensor.name in fed:
                del stored[position]
            elif tensor.name in values:
                _replace(tensor, values[tensor.name])
        if isinstance(source, str | os.PathLike):
            external_data_helper.load_external_data_for_model(model, os.path.dirname(os.path.abspath(source)))
    except OSError as error:
        raise NoSuchFile(f"cannot read {source!r} to change its initialisers: {error.strerror}") from error
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise InvalidProtobuf(f"expected an ONNX model whose initialisers can be changed: {error}") from error
    return model.SerializeToString()


def _replace(tensor: onnx.TensorProto, value: np.ndarray) -> None:
    new = numpy_helper.from_array(value, tensor.name)
    if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
        wanted, got = (f"{onnx.TensorProto.DataType.Name(x.data_type).lower()}{list(x.dims)}" for x in (tensor, new))
        raise InvalidArgument(f"initialiser {tensor.name!r}: expected {wanted}, got {got}")
    tensor.CopyFrom(new)
