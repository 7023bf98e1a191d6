"""Telling one build of armlet from another, to the byte, so that what any other compiled or planned is never used."""

import functools
import os
from collections.abc import Iterator
from importlib.util import find_spec

from armlet.host.files import remembered_digest


@functools.cache
def source_digest(package: str = "armlet") -> str:
    """A digest of a package's source, however it is installed. The backends and the tools count as packages apart."""
    spec = find_spec(package)
    assert spec and spec.origin
    modules = list(_modules(folder := os.path.dirname(spec.origin)))

    def read() -> Iterator[bytes]:
        for module in modules:
            with open(module.path, "rb", 0) as file:
                yield from (module.name.encode(), file.readall())

    return remembered_digest(folder, [module.stat() for module in modules], read).hex()


def _modules(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            yield entry
        elif entry.name not in ("backends", "tools", "__pycache__") and entry.is_dir():
            yield from _modules(entry.path)


def build_digest() -> str:
    """Of the runtime and the built-in backends."""
    return source_digest() + source_digest("armlet.backends")
