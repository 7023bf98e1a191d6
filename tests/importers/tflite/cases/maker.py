"""What a case is, and the tensors that go into one."""

import itertools
import zlib
from dataclasses import dataclass

import numpy as np

from tests.importers.tflite.writer import Constant, Input, Output, single_operator

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4
FLOAT, BYTES, SIGNED, ALL = "float32", "float32 int8 uint8", "float32 int8 int16", "float32 int8 uint8 int16"
HYBRID = {"hybrid": True}
MOVABLE = f"{ALL} int32"


class Maker:
    """Tensors of one type, whose real values lie in a given range."""

    def __init__(self, dtype, seed):
        self.dtype, self.random = np.dtype(dtype), np.random.default_rng(seed)
        self.quantized = dtype in ("int8", "uint8", "int16")

    def quantization(self, low, high):
        if not self.quantized:
            return None
        if self.dtype == np.int16:
            return max(-low, high) / 32767, 0
        scale = (high - min(low, 0)) / 255
        return scale, np.iinfo(self.dtype).min + round(-min(low, 0) / scale)

    def x(self, *shape, low=-3.0, high=4.0, kind=Input, quantization=None):
        values, quantization = self.random.uniform(low, high, shape), quantization or self.quantization(low, high)
        if quantization:
            limits = np.iinfo(self.dtype)
            values = np.clip(np.rint(values / quantization[0]) + quantization[1], limits.min, limits.max)
        return kind(np.asarray(values > 0 if self.dtype == bool else values).astype(self.dtype), quantization)

    def c(self, *shape, **keywords):
        return self.x(*shape, kind=Constant, **keywords)

    def y(self, low=-3.0, high=4.0):
        return Output(self.dtype, self.quantization(low, high))

    def fixed(self, int8, uint8=None, int16=None):
        """An output whose quantisation LiteRT prescribes."""
        return Output(self.dtype, {"int8": int8, "uint8": uint8, "int16": int16}.get(self.dtype.name))

    def weights(self, *shape, axis=None, hybrid=False):
        if self.dtype == np.uint8 or not (self.quantized or hybrid):
            return self.c(*shape, low=-0.5, high=0.4)
        scales = self.random.uniform(0.002, 0.004, 1 if axis is None else shape[axis])
        return Constant(self.random.integers(-127, 128, shape, np.int8), (scales, 0, axis or 0))

    def bias(self, count, x, weights):
        values = self.random.uniform(-1, 1, count)
        if not self.quantized:
            return Constant(values.astype(self.dtype))
        scales = np.float32(x.quantization[0]) * np.float32(weights.quantization[0])
        return Constant((values / scales).astype(np.int64 if self.dtype == np.int16 else np.int32), (scales, 0))

    def indices(self, high, *shape, dtype=np.int32):
        return Input(self.random.integers(0, high, shape, dtype))


@dataclass
class Case:
    operator: str
    label: str
    dtype: str
    build: object
    tolerances: dict

    def __str__(self):
        return "-".join(filter(None, (self.operator, self.label, self.dtype)))

    def parts(self):
        inputs, outputs, *options = self.build(Maker(self.dtype, zlib.crc32(str(self).encode())))
        return inputs, outputs if isinstance(outputs, list) else [outputs], options[0] if options else {}

    def model(self):
        inputs, outputs, options = self.parts()
        return single_operator(self.operator, inputs, outputs, **options)


CASES = []


def case(operators, dtypes, build, label="", **tolerances):
    """`build(maker)` gives the inputs, the output or outputs, and perhaps the options."""
    for operator, dtype in itertools.product(operators.split(), dtypes.split()):
        CASES.append(Case(operator, label, dtype, build, tolerances))
