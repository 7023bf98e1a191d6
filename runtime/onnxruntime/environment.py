"""ONNX Runtime's process-wide calls, and the names that only other devices need."""

import enum
from typing import Any

import armlet
from armlet.onnxruntime.errors import ignored, refused
from armlet.onnxruntime.session import PROVIDER
from armlet.switch import VERSIONS

package_name = "onnxruntime"
version = VERSIONS[package_name]
cuda_version = ""


def get_available_providers() -> list[str]:
    return [PROVIDER]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return version


def get_build_info() -> str:
    return f"armlet {armlet.__version__}, in place of ONNX Runtime {version}"


def print_debug_info() -> None:
    print(get_build_info())


def get_ep_devices() -> list[Any]:
    return []


def has_collective_ops() -> bool:
    return False


def copy_tensors(src: Any, dst: Any, stream: Any = None) -> None:
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


class OrtMemoryInfo:
    """Only ever passed to `create_and_register_allocator`."""

    __init__ = ignored


class OrtArenaCfg(OrtMemoryInfo):
    max_mem = arena_extend_strategy = initial_chunk_size_bytes = initial_growth_chunk_size_bytes = 0
    max_dead_bytes_per_chunk = max_power_of_two_extend_bytes = 0


set_default_logger_severity = set_default_logger_verbosity = set_default_logger_callback = ignored
disable_telemetry_events = enable_telemetry_events = ignored  # armlet sends nothing, either way
create_and_register_allocator = create_and_register_allocator_v2 = set_global_thread_pool_sizes = ignored
preload_dlls = register_execution_provider_library = unregister_execution_provider_library = ignored

set_seed = refused("set_seed", "give the model's random operators a `seed` attribute")
AdapterFormat = LoraAdapter = refused("LoRA adapters", "merge the adapter into the model")
SparseTensor = OrtSparseFormat = refused("sparse tensors", "pass a dense array")
ModelCompiler = OrtCompileApiFlags = OrtExternalInitializerInfo = refused("model compiler", "use armlet.compile")
OrtEpContextData = OrtEpContextDataBuffer = ModelCompiler
ModelPackage = ModelPackageComponentContext = ModelPackageContext = refused("model packages", "load the .onnx file")
ModelPackageOptions = ModelPackageWriteMode = ModelPackage
OrtEpAssignedNode = OrtEpAssignedSubgraph = refused("assignment of nodes", "read session.model.placement")
OrtEpDevice = OrtHardwareDevice = OrtHardwareDeviceType = refused("choice of devices", "armlet runs on the CPU")
OrtDeviceMemoryType = OrtDeviceVendorId = OrtMemoryInfoDeviceType = OrtSyncStream = OrtEpDevice
OrtExecutionProviderDevicePolicy = OrtEpDevice
