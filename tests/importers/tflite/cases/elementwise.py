"""Arithmetic, activations and conversions."""

import numpy as np

from tests.importers.tflite.cases.maker import (
    ALL,
    BYTES,
    FLOAT,
    MOVABLE,
    RELU6,
    RELU_N1_TO_1,
    SIGNED,
    case,
)
from tests.importers.tflite.writer import Constant, Input, Output

COMPLEX = np.complex64([3e30 - 4e30j, -5e-30 + 12e-30j])


def unary(low, high, x_low=-3.0, x_high=4.0, **options):
    return lambda m: ([m.x(2, 3, 17, low=x_low, high=x_high)], m.y(low, high), options)


def binary(low, high, b_low=-2.0, b_high=1.5, **options):
    return lambda m: ([m.x(2, 3, 17), m.x(3, 1, low=b_low, high=b_high)], m.y(low, high), options)


def close_values(low, high):
    return lambda m: ([m.x(50, 1, low=-0.1, high=0.2), m.x(50, low=low, high=high)], Output(bool))


def one_value(condition, values, declared):
    return lambda m: ([Input(np.ones(condition, bool)), m.x(*values), m.x(*values)], Output(shape=declared))


case("CEIL FLOOR ROUND NEG SIGN SIN COS SQUARE", FLOAT, unary(-4, 4))
case("NEG SIGN ABS", "int32", unary(-4, 4))
case("ABS", SIGNED, unary(0, 4.5))
case("RELU RELU6", ALL, unary(0, 6.5, x_high=8))
case("RELU_N1_TO_1 RELU_0_TO_1", BYTES, unary(-1.1, 1.2))
case("HARD_SWISH", BYTES, unary(-0.5, 4))
case("ELU", "float32 int8", unary(-1, 4))
case("GELU", ALL, unary(-0.2, 4, approximate=False))
case("GELU", ALL, unary(-0.2, 4, approximate=True), "tanh")
case("LEAKY_RELU", ALL, unary(-1, 4.2, alpha=0.3))
case("EXP", SIGNED, unary(0, 8, x_low=-2, x_high=2))
case("LOG", SIGNED, unary(-1, 1.5, x_low=0.5))
case("LOG", "int8 int16", unary(-3, 1.5), "below-zero")
case("RSQRT", SIGNED, unary(0, 1.5, x_low=0.5))
case("SQRT", SIGNED, unary(0, 2, x_low=0.1))
case("LOGISTIC", ALL, lambda m: ([m.x(5, 17)], m.fixed((1 / 256, -128), (1 / 256, 0), (2**-15, 0))))
case("TANH", ALL, lambda m: ([m.x(5, 17)], m.fixed((1 / 128, 0), (1 / 128, 128), (2**-15, 0))))
case("LOGICAL_NOT", "bool", unary(0, 1))
case("LOGICAL_AND LOGICAL_OR", "bool", binary(0, 1))
case("ADD SUB", f"{MOVABLE} int64", binary(-5.2, 6.3))
case("MUL", f"{MOVABLE} int64", binary(-8.2, 6.3))
case("ADD SUB MUL", BYTES, binary(-5.2, 7.3, fused_activation_function=RELU6), "relu6")
case("ADD", "float32 int32", binary(-5, 6, fused_activation_function=RELU_N1_TO_1), "relu1")
case(
    "ADD",
    "int8",
    lambda m: ([m.x(200, quantization=(1 / 32, 0)) for _ in "ab"], m.fixed((1 / 16, 3))),
    "halves",
    steps=0,
)
case("SUB DIV", FLOAT, lambda m: ([m.c(1), m.x(1, 2, low=1)], m.y()), "constant-first")
case("DIV", MOVABLE, binary(-3, 4, 1, 3))
case("FLOOR_DIV FLOOR_MOD", "float32 int32", binary(-3, 4, -3.5, -1))
case("FLOOR_DIV", FLOAT, lambda m: ([Input(np.float32([1, 2.5, -1, 0.3])), np.float32(0.1)], m.y()), "nearly-whole")
case("POW", "float32 int32", lambda m: ([m.x(3, 5, low=0.5), m.x(5, low=0)], m.y()))
case("ATAN2", FLOAT, lambda m: ([m.x(3, 5), m.x(3, 5)], m.y()))
case("SQUARED_DIFFERENCE", "float32 int8 int32", binary(0, 36))
case("MAXIMUM MINIMUM", MOVABLE, binary(-3, 4, -3, 4))
case("MAXIMUM MINIMUM", "int8", binary(-9, 7, -3, 4), "output-scale", steps=0)
case("MAXIMUM", "int8", lambda m: ([m.x(9), Constant(np.int8(3))], m.y()), "plain-bound", steps=0)
case("PRELU", "int16", lambda m: ([m.x(1, 2, 3, 5), m.weights(1, 1, 5)], m.y()))
case("PRELU", BYTES, lambda m: ([m.x(1, 2, 3, 5), m.c(1, 1, 5, low=-0.4, high=0.5)], m.y()))
case(
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL",
    MOVABLE,
    lambda m: ([m.x(9, 17), m.x(17)], Output(bool)),
)
case("LESS", "int8 uint8", lambda m: ([m.x(9, 17), m.x(17, low=-1.3, high=2.1)], Output(bool)), "two-scales")
case("EQUAL NOT_EQUAL", "int8 uint8 int16", close_values(-0.2, 0.3), "two-fine-scales")
case("LESS LESS_EQUAL GREATER GREATER_EQUAL", "int8 uint8 int16", close_values(-0.1, 0.2), "one-fine-scale")
case("LESS GREATER_EQUAL", "int8 int16", close_values(-0.2, 0.3), "two-fine-scales")
case("LESS", "uint8", binary(0, 1), "declared-quantised")
case("BITWISE_XOR STABLEHLO_AND", "int8", lambda m: ([m.x(30), m.x(30)], m.y()), "stored", steps=0)
case("RIGHT_SHIFT", "int8", lambda m: ([m.x(30), m.x(30, quantization=(0.5, 2))], m.y()), "stored", steps=0)
case("BITWISE_XOR", "int32", lambda m: ([m.x(3, 5, low=-999, high=999), m.x(5, high=999)], m.y()))
case("RIGHT_SHIFT", "int32", lambda m: ([m.x(30, low=-999, high=999), m.x(30, low=-5, high=40)], m.y()))
case("ADD_N", "float32 int32", lambda m: ([m.x(3, 5), m.x(3, 5), m.x(3, 5)], m.y()))
case("SELECT", MOVABLE, lambda m: ([Input([True, False, True]), m.x(3, 3), m.x(3, 3)], m.y()))
case("SELECT_V2", MOVABLE, lambda m: ([Input([True, False, True]), m.x(3, 3), m.x(2, 1, 1)], m.y()))
case("SELECT SELECT_V2", FLOAT, one_value((1,), (), ()), "declared-scalar")
case("SELECT SELECT_V2", FLOAT, one_value((), (1,), (1, 1)), "declared-matrix")
case("SELECT_V2", FLOAT, one_value((), (1,), (2,)), "declared-larger")
case("SELECT SELECT_V2", "complex64", lambda m: ([Input([True, False]), *map(Input, np.diag(COMPLEX))], m.y()))
for target in ("float32", "int32", "int64", "uint8", "bool", "float16", "complex64"):
    case("CAST", "float32 int32 bool", lambda m, t=target: ([m.x(3, 5, low=-0.9, high=99)], Output(t)), target)
case("BITCAST", FLOAT, lambda m: ([m.x(3, 5)], Output(np.int32)))
case("BITCAST", FLOAT, lambda m: ([m.x(3, 5)], Output(np.int8)), "narrower")
case("BITCAST", "int32", lambda m: ([m.x(3, 2, low=-999)], Output(np.int64)), "wider")
case("QUANTIZE", "int8 uint8 int16", lambda m: ([Input(np.linspace(-5, 5, 77, dtype=np.float32))], m.y()))
case("QUANTIZE", "int8 uint8 int16", lambda m: ([m.x(77)], Output(np.int8, (0.02, 5))), "again")
case("QUANTIZE", "int16", lambda m: ([m.x(77)], Output(np.int32, (0.002, 0))), "wide")
case("QUANTIZE", "int8 int16", lambda m: ([Input(np.arange(-9e5, 9e5, 7001, np.int32), (5e-6, 999))], m.y()), "int32")
case("QUANTIZE", FLOAT, lambda m: ([m.x(4, 2)], Output(np.int8, ([0.1, 0.03], [1, -2], 1), (4, 2))), "per-axis")
case("DEQUANTIZE", "int8 uint8 int16 float16", lambda m: ([m.x(77)], Output()))
case("DEQUANTIZE", "int8", lambda m: ([m.weights(3, 4, axis=1)], Output()), "per-axis")
case("FAKE_QUANT", FLOAT, unary(0, 1, min=-1.1, max=3.0, num_bits=6))
case(
    "FAKE_QUANT",
    FLOAT,
    lambda m: ([Input(np.float32(np.arange(-700, 700) / 100))], m.y(), {"min": -6.0, "max": 6.0, "num_bits": 8}),
    "near-ties",
)
case("COMPLEX_ABS", FLOAT, lambda m: ([Input(COMPLEX)], m.y()), "extremes")
case("BUCKETIZE", "float32 int32", lambda m: ([m.x(40)], Output(np.int32), {"boundaries": [-1.0, 0.0, 0.0, 2.5]}))
case(
    "STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM",
    "float32 int32",
    lambda m: ([m.x(3, 5), m.x(3, 5)], m.y()),
)
case("STABLEHLO_ADD STABLEHLO_MULTIPLY", "bool", lambda m: ([m.x(30), m.x(30)], m.y()))
case("STABLEHLO_AND STABLEHLO_SHIFT_LEFT", "int32", lambda m: ([m.x(9, high=99), m.x(9, low=0, high=9)], m.y()))
