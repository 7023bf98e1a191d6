"""What tells one compiler from another."""

import functools
import os
from importlib.util import find_spec

from armlet.host import cache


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
