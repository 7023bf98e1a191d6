"""Which armlet this is, to the byte, so that plans made by any other are never used."""

import functools
import os
from importlib import import_module

from armlet.host import cache


@functools.cache
def build_digest() -> str:
    """A digest of the source of the runtime and the built-in backends, however they are installed."""
    parts: list[bytes] = []
    for package in ("armlet", "armlet.backends"):
        root = os.path.dirname(import_module(package).__file__ or "")
        for folder, subfolders, names in os.walk(root, followlinks=True):
            subfolders[:] = sorted(set(subfolders) - {"backends", "tools", "__pycache__"})
            for name in sorted(names):
                if name.endswith(".py"):
                    with open(os.path.join(folder, name), "rb", 0) as file:
                        parts += name.encode(), file.readall()
    return cache.digest(*parts).hex()
