"""What tells one build of the kernels from another."""

import functools
import os
from importlib.util import find_spec

from armlet.host import cache

_PACKAGE = os.path.dirname(__file__)


@functools.cache
def source_digest() -> str:
    """It changes with any source file of this backend."""
    sources = []
    for folder, _, names in sorted(os.walk(_PACKAGE)):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb") as file:
                sources.append(file.read())
    return cache.digest(*sources).hex()


@functools.cache
def compiler_digest() -> str:
    """It changes with the version of numba or llvmlite, and imports neither."""
    versions = []
    for package in ("numba", "llvmlite"):
        spec = find_spec(package)
        if spec and spec.origin:
            with open(os.path.join(os.path.dirname(spec.origin), "_version.py"), "rb") as file:
                versions.append(file.read())
    return cache.digest(*versions).hex()
