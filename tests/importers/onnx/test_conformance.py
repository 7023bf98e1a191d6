"""The standard's own cases for the operators whose conversion takes the most steps."""

import functools
import warnings
from importlib import import_module

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as cases

from tests.importers.onnx.models import run

FAMILIES = """affinegrid attention batch_normalization col2im convinteger convtranspose cumprod deformconv det dft
dynamicquantizelinear einsum gemm gridsample groupnormalization gru if_ loop lstm matmulinteger maxunpool
melweightmatrix nonmaxsuppression onehot qlinearconv qlinearmatmul resize reversesequence rnn roialign
rotaryembedding scan scatterelements slice stft tensorscatter trilu unique"""


@functools.cache
def standard_cases(family):
    """Importing a family's module builds its cases. Building all the standard's would take many seconds."""
    start = len(cases._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        import_module(f"{cases.__name__}.{family}")
    return list(filter(is_plain, cases._NodeTestCases[start:]))


def is_plain(case):
    values = [*case.model.graph.input, *case.model.graph.output]
    return "_expanded" not in case.name and all(0 < x.type.tensor_type.elem_type < 14 for x in values)


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@pytest.mark.parametrize("family", FAMILIES.split())
def test_the_standards_cases(family):
    chosen = standard_cases(family)
    assert chosen
    for case in chosen:
        for inputs, expected in case.data_sets:
            feeds = {value.name: array(x) for value, x in zip(case.model.graph.input, inputs, strict=True)}
            for got, wanted in zip(run(case.model, feeds), map(array, expected), strict=True):
                np.testing.assert_allclose(got, wanted, case.rtol, max(case.atol, 1e-6), err_msg=case.name, strict=True)
