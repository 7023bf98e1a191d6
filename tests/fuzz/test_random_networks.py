import pytest

from tests.fuzz.random_networks import check


@pytest.mark.parametrize("seed", range(150))
def test_rewrites_keep_the_answer(seed):
    check(seed, "ref")
