"""Weights that stay narrow in memory, and give the same results."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import armlet
from armlet.backends.neon.backend import NeonBackend
from tests.importers.onnx.models import Fed, assert_agrees, i64, model, node, normal, run, run_peer, single, stored


@pytest.fixture
def held(monkeypatch):
    """The constants of each program that neon compiles."""
    programs, precompile = [], NeonBackend.precompile
    monkeypatch.setattr(NeonBackend, "precompile", lambda *a, **k: programs.append(precompile(*a, **k)) or programs[-1])
    return lambda: [constant for constant in programs[-1].constants if constant.nbytes > 4096]


def total_bytes(constants):
    return sum(constant.nbytes for constant in constants)


def nibbles(name, kind, shape):
    values = np.random.default_rng(len(name)).integers(0, 16, shape) - 8 * (kind == TensorProto.INT4)
    return helper.make_tensor(name, kind, shape, values.ravel().tolist())


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4], ids=["int4", "uint4"])
@pytest.mark.parametrize("zero_points", [False, True])
def test_a_dequantised_embedding_and_its_tied_product_share_narrow_weights(kind, zero_points, held):
    constants = {"w": nibbles("w", kind, (256, 64)), "s": normal(256, 2) / 8, "bias": normal(256)}
    constants |= {"zeros": nibbles("zeros", kind, (256, 2))} if zero_points else {}
    nodes = [
        node("DequantizeLinear", "w,s" + ",zeros" * zero_points, "table", axis=1, block_size=32),
        node("Gather", "table,ids", "x"),
        node("Gemm", "x,table,bias", "y", transB=1),
        node("Transpose", "table", "turned"),
        node("MatMul", "x,turned", "z"),
    ]
    feeds = {"ids": i64(3, -1, 200)}
    proto = model(nodes, feeds, ["x", "y", "z"], constants, opset=21)
    wanted = run_peer(model(nodes, feeds, ["x", "y", "z", "table"], constants, opset=21), feeds)
    x, table = wanted[0], wanted[3]
    for backend in ("ref", "neon"):
        for got, expected in zip(
            run(proto, feeds, backend), (x, x @ table.T + constants["bias"], x @ table.T), strict=True
        ):
            np.testing.assert_allclose(got, expected, atol=1e-4)
    assert total_bytes(held()) <= 256 * (32 + 2 * 6)


def test_dequantised_weights_whose_last_block_is_short(held):
    weights, scales, x = stored(np.int8, 200, 70), normal(7, 70) / 100, normal(2, 3, 200)
    nodes = [node("DequantizeLinear", "w,s", "real", axis=0, block_size=32), node("MatMul", "x,real", "y")]
    (y,) = run(model(nodes, {"x": x}, ["y"], {"w": weights, "s": scales}, opset=21), {"x": x}, "neon")
    np.testing.assert_allclose(y, x @ (weights * scales.repeat(32, 0)[:200]), atol=1e-4)
    assert total_bytes(held()) < 2 * weights.size


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_inputs_are_rounded_only_where_the_file_allows_it(bits):
    operands = Fed(normal(3, 64)), stored(np.uint8, 20, 2, 4 * bits), normal(20, 2) / 2**bits
    cases = [
        single("com.microsoft.MatMulNBits", *operands, K=64, N=20, block_size=32, bits=bits, accuracy_level=n)
        for n in (0, 4)
    ]
    assert_agrees(*cases[0], "neon")
    (exact,), (rounded,) = (run(*case, "neon") for case in cases)
    assert 1e-4 < np.abs(rounded - exact).max() / np.abs(exact).max() < 0.02


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_exact_weights_take_half_the_room_in_one_layout_for_any_rows(dtype, held):
    weights = [normal(*shape) / 32 for shape in ((1000, 1003), (1003, 70))]
    weights = [
        w.astype(np.float16).astype(np.float32) if dtype == "float16" else (w.view("u4") >> 16 << 16).view("f4")
        for w in weights
    ]
    constants = {"w": weights[0], "v": weights[1], "gain": normal(1000), "bias": normal(1003)}
    nodes = [
        node("Mul", "x,gain", "a"),
        node("MatMul", "a,w", "b"),
        node("Add", "b,bias", "c"),
        node("MatMul", "c,v", "y"),
    ]
    layouts = set()
    for rows in (1, 9, 300):
        feeds = {"x": normal(rows, 1000)}
        assert_agrees(model(nodes, feeds, ["y"], constants), feeds, "neon", atol=2e-5)
        assert total_bytes(held()) < 0.6 * total_bytes(weights)
        layouts.add(frozenset(constant.tobytes() for constant in held()))
    assert len(layouts) == 1


def test_an_exact_embedding_and_its_tied_product_share_one_narrow_copy(held):
    table, feeds = (normal(9001, 128) / 8).astype(np.float16).astype(np.float32), {"ids": i64(0, 9000, -70)}
    nodes = [node("Gather", "table,ids", "x"), node("Transpose", "table", "turned"), node("MatMul", "x,turned", "y")]
    proto = model(nodes, feeds, ["x", "y"], {"table": table})
    assert_agrees(proto, feeds, "neon")
    assert total_bytes(held()) < 0.55 * table.nbytes
    with pytest.raises(armlet.InputError, match="out of range"):
        run(proto, {"ids": i64(0, 9001, 0)}, "neon")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_vocabularys_bytes_stay_bytes_before_a_float_product(dtype, held):
    weights, x = stored(dtype, 64, 65600), normal(1, 64)
    nodes = [node("DequantizeLinear", "w,s,z", "real"), node("MatMul", "x,real", "y")]
    constants = {"w": weights, "s": np.float32(0.01), "z": dtype(100)}
    (y,) = run(model(nodes, {"x": x}, ["y"], constants), {"x": x}, "neon")
    np.testing.assert_allclose(y, x @ ((weights - np.float32(100)) * np.float32(0.01)), atol=1e-4)
    assert total_bytes(held()) < 1.2 * weights.size
