import os
import subprocess

import pytest

from tests.backends.test_models import DIGESTS
from tests.shared import shared_file
from tests.support import python

NAME = "kws_dscnn_int8.tflite"


@pytest.mark.aarch64
@pytest.mark.skipif("ARMLET_HOST_PYTHON" not in os.environ, reason="needs the Python of an emulator's host")
def test_a_file_compiled_on_another_architecture_runs_without_a_compiler(tmp_path):
    path = tmp_path / "model.armlet"
    compiling = "import sys, armlet; armlet.compile(*sys.argv[1:3], target=sys.argv[3])"
    command = [os.environ["ARMLET_HOST_PYTHON"], "-c", compiling, shared_file(NAME), path, os.environ["QEMU_CPU"]]
    subprocess.run(command, check=True, env=os.environ | {"ARMLET_CACHE_DIR": str(tmp_path / "host")})
    running = """
import sys
from tests.backends.test_models import digest
print(digest(sys.argv[1], backends=["neon"], trusted=True), "numba" in sys.modules)
"""
    assert python(running, path, ARMLET_CACHE_DIR=tmp_path / "board") == f"{DIGESTS[NAME]} False"
