"""A neural-network inference runtime for Arm boards: `armlet.load(path).run(x)`."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from armlet.backend.interface import Backend as Backend
    from armlet.backend.interface import Support as Support
    from armlet.backend.interface import WorkloadFactory as WorkloadFactory
    from armlet.backend.registry import get_backend as get_backend
    from armlet.backend.registry import register_backend as register_backend
    from armlet.backend.workload import TensorHandle as TensorHandle
    from armlet.backend.workload import WorkingMemory as WorkingMemory
    from armlet.backend.workload import Workload as Workload
    from armlet.building.network import Network as Network
    from armlet.errors import ArmletError as ArmletError
    from armlet.errors import ClosedError as ClosedError
    from armlet.errors import CompilerError as CompilerError
    from armlet.errors import InputError as InputError
    from armlet.errors import LimitError as LimitError
    from armlet.errors import ModelError as ModelError
    from armlet.errors import OptionError as OptionError
    from armlet.errors import StoppedError as StoppedError
    from armlet.errors import UnsupportedError as UnsupportedError
    from armlet.execution.composite import QueueDescriptor as QueueDescriptor
    from armlet.graph.tensor import Quantization as Quantization
    from armlet.graph.tensor import TensorInfo as TensorInfo
    from armlet.model.loader import load as load
    from armlet.model.model import Model as Model
    from armlet.model.shipping import compile as compile
    from armlet.model.shortcut import ModelMemory as ModelMemory
    from armlet.ops.custom import register_operator as register_operator
    from armlet.options import Limits as Limits
    from armlet.options import Options as Options
    from armlet.switch import install as install

__version__ = "0.2.0"

if sys.platform == "win32":
    raise ImportError("armlet runs on Linux and macOS. On Windows, install and run it inside WSL")

# Names are imported on first use, so that a warm start and `armlet --help` pay only for what they touch.
_EXPORTS = {
    "backend.interface": "Backend Support WorkloadFactory",
    "switch": "install",
    "errors": "ArmletError ClosedError CompilerError InputError LimitError ModelError OptionError StoppedError "
    "UnsupportedError",
    "model.loader": "load",
    "model.model": "Model",
    "building.network": "Network",
    "ops.custom": "register_operator",
    "options": "Limits Options",
    "backend.registry": "get_backend register_backend",
    "model.shipping": "compile",
    "model.shortcut": "ModelMemory",
    "graph.tensor": "Quantization TensorInfo",
    "backend.workload": "TensorHandle WorkingMemory Workload",
    "execution.composite": "QueueDescriptor",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(import_module(f"armlet.{_MODULE_OF[name]}"), name)
    if name == "ops":
        return import_module("armlet.ops")
    raise AttributeError(f"module 'armlet' has no attribute {name!r}")
