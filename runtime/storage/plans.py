"""Where a model's plans come from: its .armlet file, the compile cache, or the planner."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from armlet.backend.registry import get_backend
from armlet.errors import ArmletError, UnsupportedError, malformed
from armlet.host.memory import aligned_copy
from armlet.host.sources import build_digest
from armlet.ops.precompiled import Precompiled
from armlet.options import Options
from armlet.planning.planned import PlannedSegment
from armlet.storage.codec import decode, encode
from armlet.storage.container import Container, pack

Planner = Callable[[Options], PlannedSegment]

_SHARE_FROM_BYTES = 1 << 16


class _Needs(NamedTuple):
    """What a plan in a .armlet file was made with."""

    backends: tuple[str, ...]
    has_code: bool


class PlanStore:
    """Plans everything anew, and keeps one copy of the arrays that plans for different sizes have in common."""

    def __init__(self) -> None:
        self._arrays: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()

    def fetch(self, key: str, position: str, options: Options, planner: Planner) -> PlannedSegment:
        """The segment called `key`. Stages with one `position` are the same layers at different sizes."""
        return self._shared(planner(options), options)

    def _shared(self, segment: PlannedSegment, options: Options) -> PlannedSegment:
        for layer in segment.planned.graph.layers:
            if options.any_size and isinstance(layer.op, Precompiled):
                with suppress(UnsupportedError):
                    blobs: dict[str, memoryview] = {}
                    known = {name: array.data for name, array in self._arrays.items()}
                    name = encode(layer.op, blobs, options.backends, known)
                    layer.op = decode(name, {n: self._kept(n, blobs[n]) for n in blobs}, options.backends, code=True)
        return segment

    def _kept(self, name: str, blob: memoryview) -> memoryview:
        array = self._arrays.get(name)
        if array is None:
            array = self._arrays[name] = aligned_copy(blob)
        return array.data


class StoredPlans(PlanStore):
    """The plans of a network that lies in a container.

    A new plan is written to the cache and mapped back, so a cold model holds no more memory than a warm one.
    Its arrays go to an entry of their own, which the plans for other sizes refer to.
    """

    def __init__(self, source: Container, use_cache: bool, trusted: bool) -> None:
        super().__init__()
        self._source = source
        self._use_cache = use_cache
        self._trusted = trusted
        self._weights: dict[str, Container] = {}

    def fetch(self, key: str, position: str, options: Options, planner: Planner) -> PlannedSegment:
        try:
            if not self._trusted:
                planner = functools.partial(self._plan_untrusted, key, planner)
            elif needs := self._shipped_needs(key, options):
                return decode(self._source.sections[f"plan {key}"], self._source, needs.backends, code=True)
            if not self._use_cache:
                return super().fetch(key, position, options, planner)
            entry = self._cache_key("plan", key, options)
            segment = self._cached(entry, options)
            if segment is None:
                planned = planner(options)
                with suppress(UnsupportedError):  # a backend's compiled form is not plain data
                    self._store(entry, position, planned, options)
                segment = self._cached(entry, options) or self._shared(planned, options)
            return segment
        finally:
            self._source.release_pages()

    def _plan_untrusted(self, key: str, planner: Planner, options: Options) -> PlannedSegment:
        with suppress(ArmletError):  # only the network has to make sense
            if (needs := self._shipped_needs(key, options)) and needs.has_code:
                _suggest_trust()
        return planner(options)

    def _shipped_needs(self, key: str, options: Options) -> _Needs | None:
        """None, unless the file has a plan of this name that suits the options and this machine."""
        source = self._source
        if f"plan {key}" not in source.sections or not options.optimize or options.rewrites is not None:
            return None
        with malformed("the description of a stored plan"):
            build, asked, fingerprints = decode(source.sections[f"needs {key}"], source)
            if build != build_digest() or asked != options.backends[: len(asked)] or fingerprints.keys() - {*asked}:
                return None
            for name, wanted in fingerprints.items():
                backend = get_backend(name)
                if not backend.can_run(wanted) or (options.target and backend.fingerprint(options) != wanted):
                    return None
        return _Needs(asked, bool(fingerprints))

    def _cache_key(self, kind: str, name: str, options: Options) -> str:
        fingerprint = get_backend(options.backends[0]).fingerprint(options)
        settings = replace(options, threads=None, target=None)  # the fingerprint has the target, under one name
        return repr((kind, name, self._source.identity, build_digest(), settings, fingerprint))

    def _cached(self, key: str, options: Options) -> PlannedSegment | None:
        entry = Container.cached(key)
        if entry is None:
            return None
        weights, fingerprints = decode(entry.sections["needs"], entry)
        if any(get_backend(name).fingerprint(options) != stored for name, stored in fingerprints.items()):
            return None
        try:
            return decode(entry.sections["plan"], self._with_weights(entry, weights), options.backends, code=True)
        except ArmletError:  # its weights were evicted
            return None

    def _store(self, key: str, position: str, segment: PlannedSegment, options: Options) -> None:
        # The first size's packed weights often serve the code for any size too.
        weights = [self._cache_key("weights", position, replace(options, any_size=False))]
        weights += [self._cache_key("weights", position, options)] if options.any_size else []
        for name in weights:
            # Stored plans must refer to what is on disk now, which may not be what was mapped earlier.
            current = Container.cached(name)
            if name in self._weights and (current is None or current.identity != self._weights[name].identity):
                del self._weights[name]
        blobs: dict[str, memoryview] = {}
        document = encode(segment, blobs, options.backends, self._with_weights({}, weights))

        def missing() -> dict[str, memoryview]:
            present = self._with_weights({}, weights)
            return {name: blob for name, blob in blobs.items() if name not in present}

        arrays = {name: blob for name, blob in missing().items() if name != document}
        worth_sharing = weights[-1] not in self._weights and sum(map(len, arrays.values())) >= _SHARE_FROM_BYTES
        if worth_sharing and (container := Container.stored(weights[-1], pack({}, arrays))):
            self._weights[weights[-1]] = container
        own = missing()
        used = [name for name in weights if not blobs.keys().isdisjoint(self._weights.get(name, ()))]
        # The first backend's fingerprint is in the key. Others are not even imported unless a layer reached them.
        fingerprints = {name: get_backend(name).fingerprint(options) for name in _asked(segment, options)[1:]}
        Container.stored(key, pack({"needs": encode((used, fingerprints), own), "plan": document}, own))

    def _with_weights(self, entry: Any, keys: list[str]) -> ChainMap[str, memoryview]:
        for key in keys:
            if key not in self._weights and (container := Container.cached(key)):
                self._weights[key] = container
        found: list[Any] = [self._weights[key] for key in keys if key in self._weights]
        return ChainMap(entry, *found, self._source)  # type: ignore[arg-type]


@functools.cache  # once in a process
def _suggest_trust() -> None:
    import logging

    logging.getLogger("armlet").warning(
        "armlet is compiling a .armlet file that already holds code for this machine. "
        "If you trust whoever made the file, load it with trusted=True or --trusted to run that code."
    )


def shipped_sections(
    key: str, segment: PlannedSegment, options: Options, blobs: dict[str, memoryview]
) -> dict[str, str]:
    """A segment as a .armlet file holds it, with what a machine needs in order to use it."""
    planned = segment.planned
    layers = zip(planned.graph.layers, planned.backends, strict=True)
    compilers = {backend for layer, backend in layers if isinstance(layer.op, Precompiled)}
    fingerprints = {name: get_backend(name).fingerprint(options) for name in sorted(compilers)}
    return {
        f"needs {key}": encode((build_digest(), _asked(segment, options), fingerprints), blobs),
        f"plan {key}": encode(segment, blobs, options.backends),
    }


def _asked(segment: PlannedSegment, options: Options) -> tuple[str, ...]:
    """The backends that had a say in a segment: those up to the last that took a layer."""
    last = max((options.backends.index(entry.backend) for entry in segment.placement), default=0)
    return options.backends[: last + 1]
