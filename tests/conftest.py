import os

import pytest
from hypothesis import HealthCheck, settings

from armlet.backend import registry
from armlet.host.sources import build_digest
from tests.support import ToyBackend
from tests.tools.models import write_classifier

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
build_digest()  # which may write an entry, so not while a test counts them

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty compile cache."""
    monkeypatch.setenv("ARMLET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def toy(monkeypatch, cache_folder):
    backend = ToyBackend()
    monkeypatch.setitem(registry._factories, "toy", ToyBackend)
    monkeypatch.setitem(registry._instances, "toy", backend)
    return backend


@pytest.fixture(params=[("neon", "ref"), ("ref",)], ids=["neon", "ref"])
def backends(request):
    return request.param


@pytest.fixture
def classifier(tmp_path):
    return write_classifier(tmp_path / "classifier.onnx")
