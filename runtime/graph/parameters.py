"""Brings a descriptor's parameters to the plain, immutable types that its fields declare."""

from __future__ import annotations

import dataclasses
import functools
import operator
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from armlet.graph.sizes import is_symbolic

Converter = Callable[[Any], Any]
"""Raises TypeError or ValueError for a value that does not fit."""


def conform(descriptor: Any) -> str:
    """Convert the fields in place. Gives what is wrong with the first that does not fit, or else ""."""
    for name, convert, wanted in _fields(type(descriptor)):  # type: ignore[arg-type]
        value = getattr(descriptor, name)
        try:
            object.__setattr__(descriptor, name, convert(value))
        except (TypeError, ValueError):
            return f"expected {name} to be {wanted}, got {value!r}"
    return ""


@functools.cache
def _fields(descriptor: type) -> list[tuple[str, Converter, str]]:
    # Only fields are resolved: class variables may name types that exist for the type checker alone.
    namespace = {k: v for base in descriptor.__mro__[::-1] for k, v in vars(sys.modules[base.__module__]).items()}
    declared = types.SimpleNamespace(__annotations__={f.name: f.type for f in dataclasses.fields(descriptor)})
    return [
        (name, _dtype, "a NumPy type") if name == "dtype" else (name, *_converter(hint))
        for name, hint in typing.get_type_hints(declared, namespace).items()
    ]


def _require(holds: object, value: Any) -> Any:
    if not holds:
        raise TypeError
    return value


def _dtype(value: Any) -> str:
    return np.dtype(_require(value is not None, value)).name


def _integer(value: Any) -> Any:
    if is_symbolic(value):
        return value
    whole = operator.index(value)
    return _require(abs(whole) <= 2**64, whole)


def _number(value: Any) -> float:
    plain = value.item() if isinstance(value, np.ndarray | np.generic) else value
    return plain if isinstance(plain, float) else _integer(operator.index(plain))


def _items(value: Any) -> tuple[Any, ...]:
    return tuple(_require(isinstance(value, Iterable) and not isinstance(value, str | Mapping), value))


def _first_that_fits(converters: Iterable[Converter], value: Any) -> Any:
    for convert in converters:
        try:
            return convert(value)
        except (TypeError, ValueError):
            continue
    raise TypeError


_SCALARS: dict[Any, tuple[Converter, str]] = {
    int: (_integer, "a 64-bit integer"),
    float: (_number, "a number"),
    bool: (lambda value: bool(_require(_number(value) in (0, 1), value)), "True or False"),
    str: (lambda value: _require(isinstance(value, str), value), "a string"),
    type(None): (lambda value: _require(value is None, value), "None"),
    np.ndarray: (np.array, "an array"),
}


def _converter(hint: Any) -> tuple[Converter, str]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint in _SCALARS:
        return _SCALARS[hint]
    if origin is tuple and arguments[-1] is Ellipsis:
        each, wanted = _converter(arguments[0])
        return lambda value: tuple(map(each, _items(value))), f"a sequence, each item {wanted}"
    if origin is tuple or origin in (types.UnionType, typing.Union):
        parts, names = zip(*map(_converter, arguments), strict=True)
        if origin is not tuple:
            return functools.partial(_first_that_fits, parts), " or ".join(names)
        return lambda value: tuple(f(v) for f, v in zip(parts, _items(value), strict=True)), f"({', '.join(names)})"
    kind = origin or hint
    kind = kind if isinstance(kind, type) and kind is not Any else object
    return lambda value: _require(isinstance(value, kind), value), f"of type {kind.__name__}"
