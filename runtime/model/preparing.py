"""Filling the compile cache for another machine while a program runs on this one."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from armlet.errors import OptionError
from armlet.execution.plan import Arrays
from armlet.model.inputs import accept_inputs
from armlet.model.model import Model
from armlet.model.shipping import ScoutingStore, scouting_options
from armlet.options import Options
from armlet.planning.planned import PlannedSegment
from armlet.storage.plans import StoredPlans, name_of


class PreparingModel:
    """Stands for a model, and repeats its load and its calls on a scout, whose plans are made for the board too."""

    def __init__(self, model: Model, board: str) -> None:
        source = model._open()[0]
        if source.container is None or not model._use_cache:
            raise OptionError(
                f"cannot prepare a model for {board}, since it is not in the compile cache: the cache's folder must be"
                " writable, and a model that is passed as bytes needs --cache-all, here and on the board"
            )
        filler = _Filler(StoredPlans(source.container, True, False), replace(model.options, target=board))
        self._model, self._board = model, board
        self._scout = Model(
            source, scouting_options(model.options), model._shapes, store=filler, choice=model._ports.choice
        )
        self._settled: set[tuple[tuple[int, ...], ...]] = set()
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    def with_shapes(self, *arguments: Any, **keywords: Any) -> PreparingModel:
        return PreparingModel(self._model.with_shapes(*arguments, **keywords), self._board)

    def with_outputs(self, outputs: Iterable[str]) -> PreparingModel:
        return PreparingModel(self._model.with_outputs(outputs), self._board)

    def run(self, inputs: Any, *arguments: Any, **keywords: Any) -> Arrays:
        results = self._model.run(inputs, *arguments, **keywords)
        arrays = accept_inputs(inputs, self._model.inputs, self._model.options.limits)
        shapes = tuple(map(np.shape, arrays.values()))
        with self._lock:
            if shapes not in self._settled:
                self._scout.run(arrays)
                if len(self._scout.plans) == 1:  # the scout is slow, and no data can lead these sizes elsewhere
                    self._settled.add(shapes)
        return results


class _Filler(ScoutingStore):
    """Puts the board's plans in the cache. Its program may well meet sizes that this run does not."""

    generalizes = True

    def __init__(self, cache: StoredPlans, options: Options) -> None:
        super().__init__(options)
        self._cache = cache

    def keep(self, key: str, segment: PlannedSegment) -> None:
        stored = (name_of(offer.conditions) for offer in self._cache.offers(key, self.options) if offer.load())
        if name_of(segment.conditions) not in stored:
            self._cache.make(key, lambda options: segment, self.options, persists=True)
