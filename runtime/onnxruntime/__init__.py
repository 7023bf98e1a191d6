"""ONNX Runtime's interface on armlet: `import armlet.onnxruntime as ort`, and the rest of a script stays."""

from armlet.onnxruntime import capi as capi
from armlet.onnxruntime.capi import *  # noqa: F403

__version__ = capi.get_version_string()

del NotImplemented  # type: ignore[misc]  # a star import must not hide Python's own
