"""Every case of the standard whose inputs and outputs are tensors of NumPy's types, on both backends."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import armlet
from tests.importers.other_sizes import check_other_sizes

PLAIN_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13}
SHARES = 8
"""Building the cases takes seconds, so it waits until one runs, and a test is a share of them."""

REFUSED = re.compile(
    "test_(dequantizepacked_.*|image_decoder_.*|tfidfvectorizer_.*|training_dropout(_default)?(_mask)?"
    "|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True)"
)
"""Cases that must be refused. Any other must pass."""


@functools.cache
def standard_cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(filter(is_plain, collect_testcases(None)), key=lambda case: case.name)


def is_plain(case):
    """An `_expanded` twin is the operator's function body, written out in other operators that have their own cases."""
    graph = case.model.graph
    if "bernoulli" in case.name:  # its expected outputs are one draw of NumPy's
        return False
    plain = all(x.type.tensor_type.elem_type in PLAIN_TYPES for x in [*graph.input, *graph.output])
    return plain and "_expanded" not in case.name and all(node.domain in ("", "ai.onnx") for node in graph.node)


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(case, backends):
    model = armlet.load(case.model.SerializeToString(), backends, threads=1, cache=False)
    for inputs, expected in case.data_sets:
        feeds = {value.name: array(x) for value, x in zip(case.model.graph.input, inputs, strict=True)}
        for got, wanted in zip(model.run(feeds).values(), map(array, expected), strict=True):
            np.testing.assert_allclose(got, wanted, case.rtol, max(case.atol, 1e-6), strict=True)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("backends", [("ref",), ("neon", "ref")], ids=["ref", "neon"])
def test_the_standards_cases(backends, share):
    cases, failures = standard_cases(), {}
    assert len(cases) > 1300
    # Neighbours share kernels, so a share is a run of them.
    for case in cases[share * len(cases) // SHARES : (share + 1) * len(cases) // SHARES]:
        try:
            if REFUSED.fullmatch(case.name):
                with pytest.raises(armlet.UnsupportedError):
                    check(case, backends)
            else:
                check(case, backends)
        except (Exception, pytest.fail.Exception) as error:
            failures[case.name] = " ".join(str(error).split())[:300]
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())


def check_at_other_sizes(case, backends):
    inputs, _ = case.data_sets[0]
    feeds = {value.name: array(x) for value, x in zip(case.model.graph.input, inputs, strict=True)}
    check_other_sizes(case.model.SerializeToString(), feeds, backends, case.rtol, max(case.atol, 1e-5))


@pytest.mark.parametrize(("backends", "every"), [(("ref",), 3), (("neon", "ref"), 23)], ids=["ref", "neon"])
def test_a_plan_with_symbols_serves_other_sizes(backends, every):
    for case in standard_cases()[::every]:
        if not REFUSED.fullmatch(case.name):
            try:
                check_at_other_sizes(case, backends)
            except Exception as error:
                error.add_note(case.name)
                raise
