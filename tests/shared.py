"""The published models and benchmark scripts that lie beside the checkout."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared_file(name):
    """A file under ../shared/models. Without it the test skips, except in CI, where it must be there."""
    path = SHARED / "models" / name
    if not path.exists() and not os.environ.get("ARMLET_REQUIRE_SHARED"):
        pytest.skip(f"needs ../shared/models/{name}")
    return path
