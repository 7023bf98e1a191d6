"""The published models of docs/models.md."""

import os
from pathlib import Path

import pytest

MODELS = Path(os.environ.get("ARMLET_TEST_MODELS") or Path(__file__).resolve().parents[2] / "shared/models")


def shared_file(name):
    """Without the file the test skips, except in CI, where it must be there."""
    path = MODELS / name
    if not path.exists() and not os.environ.get("ARMLET_REQUIRE_SHARED"):
        pytest.skip(f"needs {name} in the folder that ARMLET_TEST_MODELS names")
    return path
