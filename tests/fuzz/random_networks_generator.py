"""Builds a small random network, block by block, in one number format and one layout."""

import math

import numpy as np

from armlet import Network, Quantization, TensorInfo, ops
from armlet.graph.quantization import quantize
from tests.fuzz.random_networks_blocks import FLOAT_BLOCKS, INEXACT_BLOCKS, RESHAPING_BLOCKS, SAME_SIZE_BLOCKS

# "qdq" is float layers between Quantize and Dequantize. Its scales are powers of two, so that the float arithmetic
# is exact and fusing it may change no byte.
FORMATS = ("float32",) * 6 + ("int8",) * 3 + ("uint8",) * 2 + ("qdq",) * 3 + ("int16", "float16")
CHANNELS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 33, 40)
LARGEST_TENSOR = 40_000


class Generator:
    """Blocks map a feature map to the next. Every tensor has values of about unit size, whatever its format."""

    openness = ("fixed",) * 4 + ("batch", "size")
    more_float_blocks = ()

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.net = Network()
        self.format = self.pick(FORMATS)
        self.is_float = self.format.startswith("float")
        self.is_integer = "int" in self.format
        self.real_type = np.float16 if self.format == "float16" else np.float32
        self.stored_type = self.pick(("int8", "uint8")) if self.format == "qdq" else self.format
        self.channels_first = self.chance(0.5)
        self.spatial = self.pick((1, 2, 2, 2, 2, 3))
        self.channel_axis = 1 if self.channels_first else self.spatial + 1
        self.spatial_axes = tuple(axis for axis in range(1, self.spatial + 2) if axis != self.channel_axis)
        self.allowed_steps = {}
        """For each output: how far its integers may be off, or None for a float output."""
        self.blocks = []
        self.peers = []
        """Earlier feature maps with the batch and spatial extents of the current one."""
        self._build()

    def __str__(self):
        return f"{self.format}, channels {'first' if self.channels_first else 'last'}: {' '.join(self.blocks)}"

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def channel_count(self):
        return self.pick(CHANNELS)

    def channels(self, x):
        return x.shape[self.channel_axis]

    def arranged(self, batch, spatial, channels):
        """One entry for each axis, in this network's order."""
        return (batch, channels, *spatial) if self.channels_first else (batch, *spatial, channels)

    def to_channels_last(self, x):
        return self.net.move_axis(x, 1, -1) if self.channels_first else x

    def from_channels_last(self, x):
        return self.net.move_axis(x, -1, 1) if self.channels_first else x

    def activation_type(self):
        if self.format == "int16":
            return TensorInfo((), "int16", Quantization(self.rng.uniform(3, 6) / 2**15))
        scale = 2.0 ** -self.between(4, 6) if self.format == "qdq" else self.rng.uniform(0.015, 0.05)
        zero_point = -128 if self.chance(0.1) else self.between(-40, 40)
        return TensorInfo((), self.stored_type, Quantization(scale, zero_point + 128 * (self.stored_type == "uint8")))

    def apply(self, op, *inputs):
        """A computing layer, in this network's number format."""
        if self.is_integer:
            return self.net.layer(op, *inputs, like=self.activation_type())
        return self.rounded(self.net.layer(op, *inputs))

    def elementwise(self, function, *inputs, parameters=()):
        return self.apply(ops.Elementwise(function, parameters), *inputs)

    def rounded(self, x):
        """In a QDQ network, x through Quantize and Dequantize, at times by way of plain integers as in ONNX."""
        if self.format != "qdq":
            return x
        stored = self.net.convert(x, self.activation_type())
        if self.chance(0.5):
            stored = self.net.reinterpret(self.net.reinterpret(stored, None), stored.quantization)
        return self.net.dequantize(stored)

    def constant(self, shape, mean=0.0, deviation=0.5):
        values = self.rng.normal(mean, deviation, shape)
        if self.is_float:
            return self.net.constant(values, self.real_type)
        info = self.activation_type()
        return self._as_operand(self.net.constant(quantize(values, info), quantization=info.quantization))

    def parameters(self, x, shape, axis):
        """The weights, and at times the bias, of a product on x. `axis` is that of the output channels."""
        count = shape[axis]
        deviation = 1 / math.sqrt(math.prod(shape) / count)
        weights, bias, biased = self.rng.normal(0, deviation, shape), self.rng.normal(0, 0.3, count), self.chance(0.7)
        if self.is_float:
            return [self.net.constant(values, self.real_type) for values in (weights, bias)][: 1 + biased]
        legacy = self.stored_type == "uint8" and self.chance(0.7)
        scales = deviation / self.rng.uniform(30, 70, 1 if legacy or self.chance(0.3) else count)
        if self.format == "qdq":
            scales = 2.0 ** np.round(np.log2(scales))
        quantization = Quantization(scales, self.between(100, 156) if legacy else 0, axis)
        info = TensorInfo(shape, "uint8" if legacy else "int8", quantization)
        stored = self._as_operand(self.net.constant(quantize(weights, info), quantization=info.quantization))
        step = scales * (2.0**-4 if self.format == "qdq" else x.info.scale)
        steps = np.rint(bias / step)
        bias = self.net.constant(steps, np.int32) if self.is_integer else self.net.constant(steps * step, np.float32)
        return [stored, bias][: 1 + biased]

    def _as_operand(self, stored):
        return self.net.dequantize(stored) if self.format == "qdq" else stored

    def output(self, x, steps=0):
        name = f"y{len(self.allowed_steps)}"
        if self.format == "qdq" and steps:
            x = self.net.producers()[x].inputs[0]
        self.allowed_steps[name] = None if self.is_float and x.dtype.kind == "f" else steps
        self.net.output(name, x)

    def input(self, shape):
        info = TensorInfo((), self.real_type) if self.is_float else self.activation_type()
        name = f"x{len(self.net.inputs)}"
        if self.format == "qdq" and self.chance(0.5):
            return self.rounded(self.net.input(name, shape))
        return self._as_operand(self.net.input(name, shape, info.dtype, info.quantization))

    def _extent(self):
        return self.between(1, (40, 14, 6)[self.spatial - 1])

    def _build(self):
        openness = self.pick(self.openness)
        batch = None if "batch" in openness else self.pick((1, 1, 1, 2, 3))
        extents = [None if "size" in openness and self.chance(0.8) else self._extent() for _ in self.spatial_axes]
        x = self.input(self.arranged(batch, extents, self.channel_count()))
        if self.chance(0.2):
            self.peers.append(self.input(self.arranged(batch, extents, self.channels(x))))
        blocks = SAME_SIZE_BLOCKS + RESHAPING_BLOCKS + (FLOAT_BLOCKS if self.is_float else ())
        blocks += self.more_float_blocks if self.format == "float32" else ()
        blocks += INEXACT_BLOCKS if self.format != "qdq" else ()
        length = self.between(2, 4 if self.format == "float16" else 8)
        while len(self.blocks) < length and math.prod(8 if n < 0 else n for n in x.shape) < LARGEST_TENSOR:
            block = self.pick(blocks)
            if (y := block(self, x)) is None:
                continue
            self.blocks.append(block.__name__)
            if self.chance(0.2) and (sibling := block(self, x)) is not None:  # it must not be taken for y
                self.output(sibling)
            self.peers = [*self.peers, x] if block in SAME_SIZE_BLOCKS + FLOAT_BLOCKS else []
            x = y
            if self.chance(0.12):
                self.output(x)
        self._finish(x)

    def _finish(self, x):
        ending = self.pick(("map", "map", "classifier", "rows", "index", "inexact"))
        self.blocks.append(ending)
        if ending == "classifier" and min(x.shape[1:]) > 0:
            flat = self.net.reshape(x, (-1, depth := math.prod(x.shape[1:])))
            self.output(self.apply(ops.MatMul(), flat, *self.parameters(flat, (depth, self.channel_count()), 1)))
        elif ending == "rows":
            self.output(self.net.reshape(self.to_channels_last(x), (-1, self.channels(x))))
        elif ending == "index" and not self.is_float:  # a float's last bit could decide a near tie
            op = ops.ArgMinMax(self.pick(("max", "min")), self.between(0, x.rank - 1), keep_dims=self.chance(0.5))
            self.output(self.net.layer(op, x))
        elif ending == "inexact" and (y := self.pick(INEXACT_BLOCKS)(self, x)) is not None:
            self.output(y, steps=int(self.format == "qdq"))
        else:
            self.output(x)

    def feeds(self):
        """Inputs for one call, or for calls at three sizes if the network leaves some open."""
        first = next(iter(self.net.inputs.values()))
        for _ in range(3 if first.info.is_open else 1):
            shape = [
                n if n >= 0 else self._extent() if axis else self.between(1, 4) for axis, n in enumerate(first.shape)
            ]
            yield self.feed(shape)

    def feed(self, shape):
        feed = {}
        for name, x in self.net.inputs.items():
            values = self.rng.normal(0, 1.5 if x.quantization else 1, shape)
            if self.is_float and self.chance(0.1) and values.size:
                values.flat[self.rng.integers(values.size)] = np.nan
            feed[name] = quantize(values, x.info) if x.quantization else values.astype(x.dtype)
        return feed
