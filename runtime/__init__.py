"""A neural-network inference runtime for Arm boards: `armlet.load(path).run(x)`."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from armlet.backend import Backend as Backend
    from armlet.backend import Support as Support
    from armlet.errors import ArmletError as ArmletError
    from armlet.errors import ClosedError as ClosedError
    from armlet.errors import InputError as InputError
    from armlet.errors import LimitError as LimitError
    from armlet.errors import ModelError as ModelError
    from armlet.errors import OptionError as OptionError
    from armlet.errors import UnsupportedError as UnsupportedError
    from armlet.loader import load as load
    from armlet.model import Model as Model
    from armlet.network import Network as Network
    from armlet.ops.custom import register_operator as register_operator
    from armlet.options import Limits as Limits
    from armlet.options import Options as Options
    from armlet.registry import get_backend as get_backend
    from armlet.registry import register_backend as register_backend
    from armlet.shipping import compile as compile
    from armlet.shortcut import ModelMemory as ModelMemory
    from armlet.tensor import Quantization as Quantization
    from armlet.tensor import TensorInfo as TensorInfo
    from armlet.workload import QueueDescriptor as QueueDescriptor
    from armlet.workload import TensorHandle as TensorHandle
    from armlet.workload import WorkingMemory as WorkingMemory
    from armlet.workload import Workload as Workload
    from armlet.workload import WorkloadFactory as WorkloadFactory

__version__ = "0.1.0"

if sys.platform == "win32":
    raise ImportError("armlet runs on Linux and macOS. On Windows, install and run it inside WSL")

# Names are imported on first use, so that a warm start and `armlet --help` pay only for what they touch.
_EXPORTS = {
    "backend": "Backend Support",
    "errors": "ArmletError ClosedError InputError LimitError ModelError OptionError UnsupportedError",
    "loader": "load",
    "model": "Model",
    "network": "Network",
    "ops.custom": "register_operator",
    "options": "Limits Options",
    "registry": "get_backend register_backend",
    "shipping": "compile",
    "shortcut": "ModelMemory",
    "tensor": "Quantization TensorInfo",
    "workload": "QueueDescriptor TensorHandle WorkingMemory Workload WorkloadFactory",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(import_module(f"armlet.{_MODULE_OF[name]}"), name)
    if name == "ops":
        return import_module("armlet.ops")
    raise AttributeError(f"module 'armlet' has no attribute {name!r}")
