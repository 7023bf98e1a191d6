"""Telling one build of armlet from another, to the byte, so that what any other compiled or planned is never used."""

import functools
import os
from importlib.util import find_spec

from armlet.host import cache


@functools.cache
def source_digest(package: str = "armlet") -> str:
    """A digest of a package's source, however it is installed. The backends and the tools count as packages apart."""
    spec, parts = find_spec(package), list[bytes]()
    assert spec and spec.origin
    for folder, subfolders, names in os.walk(os.path.dirname(spec.origin), followlinks=True):
        subfolders[:] = sorted(set(subfolders) - {"backends", "tools", "__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", 0) as file:
                parts += name.encode(), file.readall()
    return cache.digest(*parts).hex()


def build_digest() -> str:
    """Of the runtime and the built-in backends."""
    return source_digest() + source_digest("armlet.backends")
