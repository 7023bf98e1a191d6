import numpy as np
import pytest

from armlet import ops
from armlet.backends.neon import rules  # noqa: F401  (fills the table)
from armlet.backends.neon.lowering.table import LOWERINGS
from armlet.tools.benchmarks.cases import CASES, SIZES
from armlet.tools.benchmarks.operators import contenders, descriptor_of


@pytest.mark.parametrize("name", CASES)
def test_every_engine_does_the_same_work(name):
    case = CASES[name](SIZES["small"])
    descriptor = descriptor_of(case)
    calls = contenders(case, descriptor, "ref", threads=1, oracle=True)
    calls.pop("armlet")(None)
    expected = descriptor.outputs[0].array
    assert calls
    for engine, call in calls.items():
        got = np.asarray(call(None))
        if got.dtype == np.uint8 and expected.dtype == np.int8:
            got = (got ^ 0x80).view(np.int8)
        if got.ndim > 3 and got.size == expected.size and engine == "onnxruntime" and is_planar(case):
            got = np.moveaxis(got, 1, -1)
        tolerance = 1 if expected.dtype == np.int8 else 1e-4
        np.testing.assert_allclose(got.reshape(expected.shape), expected, rtol=0, atol=tolerance, err_msg=engine)


def is_planar(case):
    return case.op.kind in ("Conv", "Pool", "Resample", "Sample") and not getattr(case.op, "channels_first", False)


def test_every_neon_kernel_has_a_case():
    only_in_plans = {ops.Append, ops.Overwrite, ops.Branch, ops.Repeat, ops.Count, ops.Sizes}  # `streams` times these
    assert set(LOWERINGS) - only_in_plans <= {type(case(SIZES["small"]).op) for case in CASES.values()}
