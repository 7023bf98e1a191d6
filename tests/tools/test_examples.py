import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import armlet
from tests.tools.models import WEIGHTS

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def test_an_installed_backend_is_found_by_its_entry_point(classifier, tmp_path):
    source = shutil.copytree(EXAMPLES / "example-backend", tmp_path / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "-t", tmp_path / "site", source], check=True
    )

    def report(command):
        arguments = [sys.executable, "-m", "armlet.tools", command, classifier, "1", "-c", "blas,ref", "--json"]
        return json.loads(subprocess.check_output(arguments, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}))

    layers = report("inspect")["layers"]
    assert [layer["backend"] for layer in layers] == ["blas", "ref", "ref"]
    assert layers[1]["declined"] == {"blas": "it only multiplies matrices"}
    powers = np.exp(np.tanh(WEIGHTS.sum(0)))
    np.testing.assert_allclose(report("run")["outputs"]["scores"]["values"], [powers / powers.sum()], rtol=1e-5)


def test_the_demo_builds_all_of_resnet18():
    """A narrow one, so that the test needs no download. `make demo` runs the real weights."""
    generator, weights = np.random.default_rng(0), {}

    class Recorded(dict):
        def __missing__(self, name):
            window = 7 if name == "conv1.weight" else 1 if "downsample" in name else 3
            is_kernel = "conv" in name or "downsample.0" in name
            shape = (3, 3, window, window) if is_kernel else (3, 3) if name == "fc.weight" else (3,)
            return weights.setdefault(name, generator.uniform(0.01, 0.1, shape).astype(np.float32))

    net = runpy.run_path(str(EXAMPLES / "resnet18.py"))["resnet18"](Recorded())
    assert len(weights) == 20 * 5 + 2  # each convolution and its norm, then the classifier
    probabilities = armlet.load(net, "ref").run(np.zeros((1, 224, 224, 3), np.uint8))["probabilities"]
    np.testing.assert_allclose(probabilities.sum(axis=1), [1], rtol=1e-5)
