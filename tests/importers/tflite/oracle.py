"""Comparing armlet with LiteRT's reference kernels."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import armlet


def litert(data, kernels=OpResolverType.BUILTIN_REF):
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()

    def run(feed):
        for entry in interpreter.get_input_details():
            interpreter.set_tensor(entry["index"], feed[entry["name"]])
        interpreter.invoke()
        return [  # LiteRT refuses to copy out a tensor that has no elements
            interpreter.get_tensor(entry["index"]) if entry["shape"].all() else np.empty(entry["shape"], entry["dtype"])
            for entry in interpreter.get_output_details()
        ]

    return run


def assert_close(model, feed, wanted, steps=1, tolerance=1e-5):
    """Quantised outputs may be `steps` apart and floats `tolerance`. Other types must be equal."""
    for info, got, want in zip(model.outputs, model.run(feed).values(), wanted, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if info.quantization:
            np.testing.assert_allclose(got.astype(np.int64), want, rtol=0, atol=steps)
        elif got.dtype.kind in "fc":
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, want)


def assert_matches_litert(data, feeds, backends=("ref",), kernels=OpResolverType.BUILTIN_REF, **tolerances):
    """Both run the feeds in turn, so that any state carries over."""
    peer, model = litert(data, kernels), armlet.load(data, backends=backends)
    for feed in feeds:
        assert_close(model, feed, peer(feed), **tolerances)
