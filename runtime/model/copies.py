"""Finding the model that a pickle stands for, so that a worker which is sent one with every task loads it once."""

import os
from typing import Any
from weakref import WeakValueDictionary

from armlet.host.forking import Locked

KEPT_MODELS = 4
"""Unpickled models that stay loaded between tasks, when nothing else refers to them."""


class Copies(Locked):
    def __init__(self) -> None:
        super().__init__()
        self._living: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._kept: dict[str, Any] = {}

    def add(self, model: Any) -> str:
        """A name for a new model, under which this process and those forked from it will find it."""
        self._living[name := os.urandom(16).hex()] = model
        return name

    def find(self, name: str) -> Any:
        with self.lock:
            if name in self._kept:
                self._kept[name] = self._kept.pop(name)
            return self._living.get(name)

    def keep(self, name: str, model: Any) -> None:
        with self.lock:
            self._living[name] = self._kept[name] = model
            while len(self._kept) > KEPT_MODELS:
                del self._kept[next(iter(self._kept))]

    def release(self, name: str) -> None:
        with self.lock:
            self._kept.pop(name, None)


COPIES = Copies()
