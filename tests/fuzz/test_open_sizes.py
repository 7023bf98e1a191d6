import pytest

from tests.backends.parity import EMULATED
from tests.fuzz.open_sizes import check


def test_one_plan_serves_most_sizes_on_ref():
    assert sum(check(seed, "ref") for seed in range(60)) < 60 * 4  # 0 and 1 take one each


@pytest.mark.aarch64
@pytest.mark.parametrize("seed", range(2 if EMULATED else 12))
def test_a_general_plan_gives_the_reference_answer_at_every_size(seed):
    check(seed)
