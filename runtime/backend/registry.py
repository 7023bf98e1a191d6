"""The one way from the runtime to its backends."""

from collections.abc import Callable
from importlib import import_module

import numpy as np

from armlet.backend.interface import Backend
from armlet.errors import OptionError
from armlet.graph import Layer

ENTRY_POINT_GROUP = "armlet.backends"
_ARM_NN_NAMES = {"CpuAcc": "neon", "CpuRef": "ref"}

_factories: dict[str, Callable[[], Backend]] = {
    "neon": lambda: import_module("armlet.backends.neon").NeonBackend(),
    "ref": lambda: import_module("armlet.backends.ref").RefBackend(),
}
_instances: dict[str, Backend] = {}


def register_backend(name: str, factory: Callable[[], Backend]) -> None:
    """Make a backend available as `name`. Packages can instead declare an `armlet.backends` entry point."""
    if name in _factories or name in _ARM_NN_NAMES:
        raise OptionError(f"expected a new backend name, got {name!r}, which is taken")
    _factories[name] = factory


def backend_names() -> list[str]:
    from importlib.metadata import entry_points

    for point in entry_points(group=ENTRY_POINT_GROUP):
        _factories.setdefault(point.name, lambda point=point: point.load()())  # type: ignore[misc]
    return list(_factories)


def canonical_name(name: str) -> str:
    """The registered name of a backend, which may be given as Arm NN spells it."""
    known = isinstance(name, str) and (name in _ARM_NN_NAMES or name in _factories or name in backend_names())
    if not known:
        raise OptionError(f"unknown backend {name!r}: expected one of {', '.join([*backend_names(), *_ARM_NN_NAMES])}")
    return _ARM_NN_NAMES.get(name, name)


def get_backend(name: str) -> Backend:
    name = canonical_name(name)
    if name not in _instances:
        _instances.setdefault(name, _factories[name]())  # threads that race here must still agree on one
    return _instances[name]


def evaluate(layer: Layer) -> list[np.ndarray]:
    """What a core layer on constant inputs means, as the reference backend computes it. Results may be views."""
    return get_backend("ref").evaluate(layer, [x.value for x in layer.inputs])  # type: ignore[attr-defined]
