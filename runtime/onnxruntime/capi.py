"""Every public name, with the exceptions, as the modules of `onnxruntime.capi` have them."""

# ruff: noqa: F401, F403
from armlet.onnxruntime.environment import *
from armlet.onnxruntime.errors import *
from armlet.onnxruntime.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from armlet.onnxruntime.session import InferenceSession, ModelMetadata, NodeArg
from armlet.onnxruntime.values import IOBinding, OrtDevice, OrtValue

Session = InferenceSession
SessionIOBinding = IOBinding
