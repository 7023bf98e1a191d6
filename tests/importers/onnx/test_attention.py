"""Attention in ONNX Runtime's operators and in exporters' pieces, against ONNX Runtime."""

import numpy as np
import pytest

import armlet
from tests.importers.onnx.models import (
    Fed,
    assert_agrees,
    declare,
    f32,
    i64,
    model,
    node,
    normal,
    run,
    run_peer,
    single,
)

both_backends = pytest.mark.parametrize("backend", ["ref", "neon"])


def grouped(count, past, lengths, total=None, packed=False, extra=(), **attributes):
    """Four heads on two, with 16 channels each. `lengths` are each item's past and new tokens together."""
    batch = len(lengths)
    operands = (
        [Fed(normal(batch, count, 128)), None, None]
        if packed
        else [Fed(normal(batch, count, n, seed=seed)) for seed, n in enumerate((64, 32, 32))]
    )
    pasts = [Fed(normal(batch, 2, past, 16, seed=seed)) for seed in (4, 5)]
    sizes = [Fed(np.array(lengths, np.int32) - 1), np.array(total or past + count, np.int32)]
    angles = [function(normal(40, 8)) for function in (np.cos, np.sin)] if attributes.get("do_rotary") else [None] * 2
    operator, attributes = "com.microsoft.GroupQueryAttention", {"num_heads": 4, "kv_num_heads": 2, **attributes}
    return single(operator, *operands, *pasts, *sizes, *angles, *extra, outputs=3, **attributes)


@both_backends
@pytest.mark.parametrize(
    "case",
    [
        grouped(7, 0, [7, 7], packed=True, do_rotary=1),
        grouped(1, 9, [10], do_rotary=1, rotary_interleaved=1, scale=0.2),
        grouped(5, 9, [14], local_window_size=4, softcap=1.5),
        grouped(1, 9, [10], smooth_softmax=1),
        grouped(5, 9, [14], do_rotary=1, extra=[i64([3, 1, 4, 1, 5]), Fed(normal(1, 4, 5, 14)), normal(4)]),
    ],
    ids=["prompt", "token", "window", "smooth", "positions-bias-sinks"],
)
def test_group_query_attention(case, backend):
    assert_agrees(*case, backend)


@both_backends
@pytest.mark.parametrize(("lengths", "total"), [([10, 6], 10), ([6], 6)], ids=["ragged", "fixed-cache"])
def test_new_keys_go_where_each_items_length_says(lengths, total, backend):
    proto, feeds = grouped(1, 9, lengths, total, do_rotary=1)
    peer = pytest.importorskip("onnxruntime").InferenceSession(proto.SerializeToString())
    (y, *presents), (wanted, *wanted_presents) = run(proto, feeds, backend), peer.run(None, feeds)
    np.testing.assert_allclose(y, wanted, atol=1e-5)
    for got, expected in zip(presents, wanted_presents, strict=True):
        assert got.shape == expected.shape
        for item, length in enumerate(lengths):  # what lies beyond is padding
            np.testing.assert_allclose(got[item, :, :length], expected[item, :, :length], atol=1e-5)


@both_backends
@pytest.mark.parametrize(("length", "message"), [(11, "within the keys"), (6, "cannot have padding")])
def test_a_length_that_does_not_fit_the_cache_is_an_error(length, message, backend):
    with pytest.raises(armlet.InputError, match=message):
        run(*grouped(1, 9, [length]), backend)


@pytest.mark.parametrize("room", [0, 30], ids=["growing", "fixed"])
def test_a_few_plans_serve_every_token(room, caplog):
    proto, feeds = grouped(1, 9, [10], do_rotary=1)
    del proto.graph.initializer[0]  # the total length becomes an input
    proto.graph.input.append(declare("x6", np.int32, ()))
    for past in proto.graph.input[3:5]:
        past.type.tensor_type.shape.dim[2].dim_param = "past"
    loaded = armlet.load(proto.SerializeToString(), cache=False)
    with caplog.at_level("INFO", "armlet"):
        for length in range(3, 20):
            feeds |= {name: normal(1, 2, room or length, 16, seed=seed) for seed, name in enumerate(("x3", "x4"))}
            feeds |= {"x5": np.int32([length]), "x6": np.array(length + 1, np.int32)}
            got, wanted = loaded.run(feeds), run_peer(proto, feeds)
            np.testing.assert_allclose(got["y0"], wanted[0], atol=1e-5)
            assert got["y1"].shape == wanted[1].shape
    assert 1 <= sum(message.startswith("planned") for message in caplog.messages) <= 3


def test_a_cache_of_float16_is_read_as_it_is():
    query, key, value = (Fed(normal(1, 1, 32, seed=seed).astype(np.float16)) for seed in range(3))
    pasts = [Fed(normal(1, 2, 4000, 16, seed=seed).astype(np.float16)) for seed in range(2)]
    sizes, operator = (Fed(np.int32([4000])), np.int32(4001)), "com.microsoft.GroupQueryAttention"
    proto, feeds = single(operator, query, key, value, *pasts, *sizes, outputs=3, num_heads=2, kv_num_heads=2)
    # A call has room for its two outputs, and not for a wider copy.
    got = run(proto, feeds, "neon", limits=armlet.Limits(arena_bytes=3 * pasts[0].array.nbytes))
    for ours, wanted in zip(got, run_peer(proto, feeds), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-3, strict=True)


def multi_head(*operands, **attributes):
    return single("com.microsoft.MultiHeadAttention", Fed(normal(2, 5, 24)), *operands, num_heads=3, **attributes)


KEY, VALUE = Fed(normal(2, 5, 24, seed=1)), Fed(normal(2, 5, 24, seed=2))
PASTS = [Fed(normal(2, 3, 4, 8, seed=seed)) for seed in (1, 2)]
ANGLES = [function(normal(20, 4)) for function in (np.cos, np.sin)]


@both_backends
@pytest.mark.parametrize(
    "case",
    [
        multi_head(KEY, VALUE, normal(72), Fed(np.array([5, 3], np.int32)), scale=0.3),
        multi_head(KEY, VALUE, None, None, Fed(normal(1, 3, 5, 9)), *PASTS, outputs=3, unidirectional=1),
        multi_head(*PASTS),
        single("com.microsoft.RotaryEmbedding", Fed(normal(2, 5, 24)), Fed(i64(3)), *ANGLES),
        single(
            "com.microsoft.RotaryEmbedding",
            *(Fed(normal(1, 3, 2, 12)), Fed(i64([7, 2])), *ANGLES),
            interleaved=1,
            num_heads=3,
            rotary_embedding_dim=8,
        ),
        single("com.microsoft.SkipSimplifiedLayerNormalization", KEY, VALUE, normal(24), normal(24, seed=1)),
    ],
    ids=["padding", "past", "cross", "rotary", "partial-rotary", "skip-norm"],
)
def test_other_operators(case, backend):
    assert_agrees(*case, backend)


def in_pieces(middle, after=("Identity", "p", "w"), outputs=("y",), repeats=False):
    """`middle` leads from the products `s` to the softmax's input `t`."""
    feeds = {"q": normal(2, 4, 5, 8), "bias": normal(2, 1, 1, 6), "seen": normal(5, 6) > -0.5}
    feeds |= {name: normal(2, 2 if repeats else 4, 6, 8, seed=seed) for seed, name in enumerate("kv")}
    feeds["seen"][0] = False
    nodes = []
    for x in "kv":
        nodes += (
            [node("Identity", x, f"all_{x}")]
            if not repeats
            else [
                node("Unsqueeze", f"{x},two", f"{x}5"),
                node("Expand", f"{x}5,wide", f"{x}6"),
                node("Reshape", f"{x}6,heads", f"all_{x}"),
            ]
        )
    nodes += [node("Transpose", "all_k", "turned", perm=[0, 1, 3, 2]), node("MatMul", "q,turned", "s")]
    nodes += [
        node(*step) for step in (*middle, ("Softmax", "t", "p"), ("IsNaN", "p", "nan"), ("Neg", "p", "negated"), after)
    ]
    constants = {"c": f32(3), "zero": f32(0), "low": f32(-3e38), "never": f32(-np.inf), "two": i64(2)}
    constants |= {"wide": i64(2, 2, 2, 6, 8), "heads": i64(2, 4, 6, 8), "flat": i64(8, 5, 6), "back": i64(2, 4, 5, 6)}
    return model([*nodes, node("MatMul", "w,all_v", "y")], feeds, outputs, constants), feeds


def test_values_that_come_from_the_weights_make_no_cycle():
    """Each of two attentions takes its values from the other's weights, so only one can give its own."""
    feeds = {name: normal(1, 2, 5, 5, seed=seed) for seed, name in enumerate("ab")}
    steps = [("MatMul", "a,b", "s"), ("Softmax", "s", "p"), ("MatMul", "b,a", "t"), ("Softmax", "t", "q")]
    steps += [("Neg", "p", "u"), ("Neg", "q", "v"), ("MatMul", "p,v", "y"), ("MatMul", "q,u", "z")]
    assert_agrees(model([node(*step) for step in steps], feeds, ["y", "z"]), feeds, "neon")


SCALED = [("Div", "s,c", "a"), ("Add", "bias,a", "t")]


@pytest.mark.parametrize(
    ("case", "fused"),
    [
        (in_pieces(SCALED), True),
        (in_pieces(SCALED, repeats=True), True),
        (in_pieces(SCALED, outputs=("y", "p", "negated")), True),
        (in_pieces([("Where", "seen,s,low", "a"), ("Add", "a,bias", "t")]), True),
        (
            in_pieces(
                [("Add", "s,bias", "a"), ("Reshape", "a,flat", "b"), ("Mul", "b,c", "d"), ("Reshape", "d,back", "t")]
            ),
            True,
        ),
        (in_pieces([("Div", "s,c", "a"), ("Tanh", "a", "b"), ("Mul", "b,c", "d"), ("Add", "d,bias", "t")]), True),
        (in_pieces([("Where", "seen,s,never", "t")], after=("Where", "nan,zero,p", "w")), True),
        (in_pieces([("Where", "seen,s,never", "t")], after=("Where", "nan,zero,p", "w"), outputs=("y", "w")), False),
        (in_pieces([("Where", "seen,s,c", "t")]), False),
        (in_pieces(SCALED, outputs=("y", "a")), False),
    ],
    ids=[
        "plain",
        "grouped",
        "weights",
        "mask",
        "reshaped",
        "capped",
        "nan-guard",
        "guarded-weights",
        "filled",
        "scores",
    ],
)
def test_attention_in_pieces(case, fused):
    assert_agrees(*case, "neon")
    steps = armlet.load(case[0].SerializeToString(), cache=False).profile(case[1])
    assert any(step.name == "Attend" for step in steps) == fused
