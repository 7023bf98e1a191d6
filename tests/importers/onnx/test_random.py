"""Random operators: their distributions, and that every call draws again."""

import numpy as np
import pytest

import armlet
from tests.importers.onnx.models import Fed, f32, model, node, run, single

LIKE = Fed(np.zeros((100, 200), np.float32))


def loaded(nodes, outputs, feeds=None):
    return armlet.load(model(nodes, feeds or {}, outputs).SerializeToString())


@pytest.mark.parametrize(("code", "dtype"), [(1, np.float32), (10, np.float16), (11, np.float64)])
def test_normal_numbers_have_their_mean_and_scale(code, dtype):
    (y,) = run(*single("RandomNormalLike", LIKE, mean=3.0, scale=0.5, seed=1.0, dtype=code))
    assert (y.shape, y.dtype) == (LIKE.array.shape, dtype)
    np.testing.assert_allclose(np.quantile(y.astype(float), [0.1587, 0.5, 0.8413]), [2.5, 3, 3.5], atol=0.02)


def test_uniform_numbers_fill_their_range():
    (y,) = run(*single("RandomUniformLike", LIKE, low=-1.0, high=3.0, seed=-2.5))
    np.testing.assert_allclose(np.quantile(y, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.05)


def test_classes_are_drawn_by_their_logits():
    logits = np.stack([np.log(f32(1, 3, 6)) + 500, f32(-np.inf, 0, np.nan)])
    (y,) = run(*single("Multinomial", Fed(logits), sample_size=20_000, seed=0.0))
    assert y.dtype == np.int32
    shares = [np.bincount(row, minlength=3) / row.size for row in y]
    np.testing.assert_allclose(shares, [[0.1, 0.3, 0.6], [0, 1, 0]], atol=0.015)


def test_a_row_without_a_finite_logit_is_an_error():
    with pytest.raises(armlet.InputError, match="finite logit"):
        run(*single("Multinomial", Fed(f32(-np.inf, -np.inf)[None])))


@pytest.mark.parametrize("seed", [{}, {"seed": 7.0}])
@pytest.mark.parametrize("operator", ["RandomNormal", "RandomUniform"])
def test_each_call_and_each_layer_draws_anew(operator, seed):
    draws = [node(operator, "", name, shape=[16], **seed) for name in "ab"]
    network = loaded([*draws, node("Sub", "a,b", "y")], ["y"])
    first, second = (network.run({})["y"] for _ in range(2))
    assert first.any()
    assert (first != second).any()


@pytest.mark.parametrize(("seed", "repeats"), [({}, False), ({"seed": 7.0}, True)])
def test_only_a_seed_gives_each_load_the_same_series(seed, repeats):
    networks = [loaded([node("RandomNormal", "", "y", shape=[16], **seed)], ["y"]) for _ in range(2)]
    first, second = ([network.run({})["y"] for _ in range(3)] for network in networks)
    assert np.array_equal(first, second) == repeats


def test_dropout_in_training_mode_drops_its_share_and_scales_the_rest():
    y, kept = run(*single("Dropout", Fed(LIKE.array + 3), np.float32(0.25), np.array(True), outputs=2))
    assert abs(kept.mean() - 0.75) < 0.03  # ten deviations
    np.testing.assert_allclose(y, 4 * kept)


def test_integers_cannot_be_drawn():
    with pytest.raises(armlet.ModelError, match="float type"):
        run(*single("RandomNormalLike", Fed(np.zeros(3, np.int32))))
