import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from armlet import ops
from armlet.backends.neon import rules  # noqa: F401  (registers every kernel)
from armlet.backends.neon.detection import host
from armlet.backends.neon.kernels.base import KERNELS
from tests.backends.cases import CASES, Case
from tests.backends.parity import EMULATED, check, runnable_targets

OWN_EXAMPLES, OTHER_EXAMPLES = 3 if EMULATED else 20, 5


@pytest.mark.aarch64
@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("kernel", sorted(kernel.__name__ for kernel in KERNELS if kernel.computes))
def test_neon_matches_ref_between_guard_pages(kernel, target):
    assert kernel in CASES, "every kernel needs cases"
    reached = set()

    @settings(max_examples=OWN_EXAMPLES if target == host().target.name else OTHER_EXAMPLES, phases=[Phase.generate])
    @given(st.integers(0, 2**32))
    def run(seed):
        for generate in CASES[kernel]:
            reached.update(check(generate, np.random.default_rng([seed, *f"{kernel} {target}".encode()]), target))

    run()
    for seed in range(20):  # a few examples may all be ones that another kernel takes
        if kernel not in reached:
            run.hypothesis.inner_test(seed)
    assert kernel in reached


@pytest.mark.parametrize(("dtype", "declined", "message"), [("float64", False, "declined"), ("float32", True, "took")])
def test_a_case_fails_unless_neon_takes_or_declines_it_as_expected(dtype, declined, message):
    def generate(draw):
        return Case(ops.Elementwise("exp"), [draw.plain((3,), dtype)], declined=declined)

    with pytest.raises(AssertionError, match=f"neon {message}"):
        check(generate, np.random.default_rng(0), None)
