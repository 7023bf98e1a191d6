import pytest

from tests.fuzz.random_networks import check


@pytest.mark.parametrize("seed", range(150))
def test_rewrites_keep_the_answer(seed):
    check(seed, "ref")


@pytest.mark.parametrize("seed", range(36))
def test_neon_gives_the_reference_answer(seed):
    check(seed, "neon")
