"""ONNX Runtime's options for a session and for a call."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from armlet.host.stopping import StopFlag
from armlet.onnxruntime.errors import InvalidArgument, ignored, refused


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"expected a configuration key among {list(entries)}, got {key!r}")
    return entries[key]


@dataclass(slots=True)
class SessionOptions:
    """Threads, sizes of open axes, initialisers and ORT_DISABLE_ALL take effect. The rest tune what armlet lacks."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    _entries: dict[str, str] = field(default_factory=dict)
    _axis_sizes: dict[Any, int] = field(default_factory=dict)
    _initializers: dict[str, np.ndarray] = field(default_factory=dict)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._axis_sizes[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_initializer(self, name: str, value: Any) -> None:
        self._initializers[name] = np.asarray(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        if len(names) != len(values):
            raise InvalidArgument(f"expected a value for each of {len(names)} names, got {len(values)}")
        self._initializers.update(zip(names, map(np.asarray, values), strict=True))

    def has_providers(self) -> bool:
        return False

    add_provider = add_provider_for_devices = set_load_cancellation_flag = ignored
    set_provider_selection_policy = set_provider_selection_policy_delegate = ignored
    set_ep_context_data_read_func = clear_ep_context_data_read_func = ignored
    add_free_dimension_override_by_denotation = ignored  # the axis stays open, so it takes that size too
    add_external_initializers_from_files_in_memory = refused(
        "add_external_initializers_from_files_in_memory", "use add_external_initializers, or load the model by its path"
    )
    register_custom_ops_library = refused("libraries of operators", "armlet.register_operator adds one in Python")


@dataclass
class RunOptions:
    """Setting `terminate`, from any thread, stops the calls that were given these options."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _stop: StopFlag = field(default_factory=StopFlag, init=False, repr=False)

    @property
    def terminate(self) -> bool:
        return bool(self._stop)

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._stop.value = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    add_active_adapter = refused("LoRA adapters", "merge the adapter into the model, or feed its weights as inputs")
