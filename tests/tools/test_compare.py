from dataclasses import replace

import numpy as np
import pytest

import armlet
from armlet import ops
from armlet.backends.neon import rules  # noqa: F401  (fills the table)
from armlet.backends.neon.lowering.table import LOWERINGS
from armlet.tools.comparison import compare
from tests.shared import shared_file


@pytest.fixture
def plant_fault(tmp_path, monkeypatch):
    """Makes neon build its kernel for a slightly different layer than the one that it was asked for."""
    monkeypatch.setenv("ARMLET_CACHE_DIR", str(tmp_path / "cache"))

    def plant(kind, **wrong):
        lower = LOWERINGS[kind]

        monkeypatch.setitem(LOWERINGS, kind, lambda context, op, layer: lower(context, replace(op, **wrong), layer))

    return plant


@pytest.mark.parametrize("against", ["ref", "onnxruntime"])
def test_sound_kernels_agree(armlet_command, classifier, against):
    report = armlet_command("compare", classifier, "--against", against, "--json")
    assert [layer["name"] for layer in report["layers"]] == ["dense", "squash", "normalise"]
    assert report["first_divergence"] is None


@pytest.mark.parametrize("against", ["ref", "onnxruntime"])
def test_a_faulty_kernel_is_named_and_later_layers_are_not(armlet_command, classifier, plant_fault, against):
    plant_fault(ops.Elementwise, function="sin")
    text = armlet_command("compare", classifier, "--against", against, code=1)
    assert text.endswith(f"The first layer that diverges from {against} is 'squash'.\n")
    assert [line.split()[0] for line in text.splitlines() if "DIVERGES" in line] == ["squash", "scores"]


@pytest.mark.parametrize("against", ["ref", "litert"])
def test_a_quantised_model_agrees(armlet_command, against):
    report = armlet_command("compare", shared_file("kws_dscnn_int8.tflite"), "--against", against, "--json")
    assert len(report["layers"]) == 13
    assert {layer["allowed"] for layer in report["layers"]} == {int(against == "litert")}


def test_a_fault_that_needs_fusion_is_traced_to_its_layer(monkeypatch):
    net = armlet.Network()
    x = net.input("x", (4,))
    for name in "abcde":
        x = net.add(x, np.ones(4, np.float32), name=name)
    net.output("y", x)
    load = armlet.load

    def load_with_wrong_fusion(graph, backends, threads, precision):
        if "neon" in backends and {"b", "c"} <= {layer.name for layer in graph.layers}:
            layers = [replace(x, op=ops.Elementwise("sub")) if x.name == "c" else x for x in graph.layers]
            graph = replace(graph, layers=layers)
        return load(graph, "ref", threads)

    monkeypatch.setattr(armlet, "load", load_with_wrong_fusion)
    result = compare(net, {"x": np.zeros(4, np.float32)})
    assert (result.first_divergence, result.only_when_fused) == ("c", True)


def test_a_peer_that_refuses_the_model_is_an_error_of_one_line(armlet_command):
    text = armlet_command("compare", shared_file("person_detect_int8.tflite"), "-c", "ref", "-B", "litert", code=4)
    assert text.startswith("Error: litert cannot run the model") and text.count("\n") == 1


def test_the_cost_of_float16_is_shown(armlet_command, tmp_path):
    net, path = armlet.Network(), tmp_path / "dense.armlet"
    weights = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)
    net.output("y", net.layer(ops.MatMul(), net.input("x", (2, 16)), weights))
    armlet.compile(net, path)
    full, half = (
        armlet_command("compare", path, "--precision", precision, "--json") for precision in ("float32", "float16")
    )
    assert full["layers"][0]["error"] < 1e-5 < half["layers"][0]["error"] < half["layers"][0]["allowed"]
    assert half["first_divergence"] is None
