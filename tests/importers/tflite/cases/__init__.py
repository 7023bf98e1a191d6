"""Single-operator models: each builtin, in float and in each quantised type that LiteRT's reference kernels have."""

from tests.importers.tflite.cases import elementwise, recurrent, shaping, window
from tests.importers.tflite.cases.maker import CASES

__all__ = ["CASES", "elementwise", "recurrent", "shaping", "window"]
