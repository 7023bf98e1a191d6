"""ONNX Runtime's `InferenceSession` on armlet: `import armlet.onnxruntime as ort`, and the rest of a script stays."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

import armlet
from armlet.errors import InputError, ModelError
from armlet.graph.tensor import TensorInfo
from armlet.host.stopping import StopFlag, check_stop, watching
from armlet.model.loader import load

__version__ = armlet.__version__

_PROVIDER = "CPUExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double"}


class InvalidArgument(InputError, ValueError):
    """Scripts written for ONNX Runtime catch a `ValueError` for a wrong feed."""


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """The thread count, sizes of open axes and ORT_DISABLE_ALL take effect. The rest tune what armlet lacks."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    _entries: dict[str, str] = field(default_factory=dict)
    _axis_sizes: dict[Any, int] = field(default_factory=dict)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._axis_sizes[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass
class RunOptions:
    """Setting `terminate`, from any thread, stops the calls that were given these options."""

    log_severity_level: int = -1
    _stop: StopFlag = field(default_factory=StopFlag, init=False, repr=False)

    @property
    def terminate(self) -> bool:
        return bool(self._stop)

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._stop.value = bool(value)


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    return [_PROVIDER]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """Armlet logs nothing."""


class InferenceSession:
    """Whichever providers are asked for, the model runs on the CPU. `model` is the `armlet.Model` underneath."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        cache: bool | None = None,
        trusted: bool = False,
        **_tuning: Any,
    ) -> None:
        self._options = sess_options or SessionOptions()
        if not isinstance(self._options, SessionOptions):
            raise InvalidArgument(f"expected armlet.onnxruntime's SessionOptions, got {type(sess_options).__name__}")
        self.model = load(
            path_or_bytes,
            threads=self._options.intra_op_num_threads or None,
            optimize=self._options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
            cache=cache,
            trusted=trusted,
        )
        sizes = self._options._axis_sizes
        if fixed := [x for x in self.model.inputs if not sizes.keys().isdisjoint(x.signature)]:
            self.model = self.model.with_shapes({x.name: [sizes.get(n, n) for n in x.signature] for x in fixed})

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[np.ndarray]:
        """The named outputs in that order, or all of them."""
        try:
            outputs = self.model.run(input_feed) if run_options is None else self._run_until(input_feed, run_options)
        except InputError as error:
            raise InvalidArgument(str(error)) from error
        try:
            return [outputs[name] for name in output_names] if output_names else [*outputs.values()]
        except KeyError as error:
            raise InvalidArgument(f"expected outputs among {list(outputs)}, got {error}") from None

    def _run_until(self, feed: Mapping[str, Any], options: RunOptions) -> dict[str, np.ndarray]:
        if not isinstance(options, RunOptions):
            raise InvalidArgument(f"expected armlet.onnxruntime's RunOptions, got {type(options).__name__}")
        with watching(options._stop):
            outputs = self.model.run(feed)
            check_stop()  # the flag may have been set during native code
        return outputs

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self.model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        repeats: Any = self.model.metadata.get("repeated_outputs", {})
        return [_node_arg(x.replace(name=repeats.get(x.name, x.name))) for x in self.model.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        metadata: dict[str, Any] = self.model.metadata
        if metadata.get("format") != "onnx":
            raise ModelError("expected the metadata of an ONNX model, got a model of another format")
        return ModelMetadata(**{each.name: metadata[each.name] for each in fields(ModelMetadata)})

    def get_providers(self) -> list[str]:
        return get_available_providers()

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        """The model stays on the CPU."""

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_PROVIDER: {}}

    def get_overridable_initializers(self) -> list[NodeArg]:
        return []

    def get_session_options(self) -> SessionOptions:
        return self._options


def _node_arg(info: TensorInfo) -> NodeArg:
    return NodeArg(info.name, f"tensor({_TYPE_NAMES.get(info.dtype.name, info.dtype.name)})", list(info.signature))
