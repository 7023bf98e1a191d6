"""ONNX Runtime's exceptions. Each that armlet raises is also the `ArmletError` that `armlet.load` would give."""

from __future__ import annotations

from typing import Any, NoReturn

from armlet.errors import ArmletError, InputError, ModelError, StoppedError, UnsupportedError


class Fail(ArmletError):
    """A call went wrong."""


class InvalidArgument(InputError, ValueError):
    """Scripts written for ONNX Runtime catch a `ValueError` for a wrong feed."""


class NoSuchFile(ModelError):
    """There is no model at the path."""


class InvalidProtobuf(ModelError):
    """The file is not an ONNX model."""


class InvalidGraph(ModelError, Fail):
    """The model's nodes do not fit together."""


class NotImplemented(UnsupportedError):
    """armlet lacks an operator, or a part of ONNX Runtime's interface."""


class RuntimeException(ModelError, Fail):
    """A node could not take the data that reached it."""


class Terminated(StoppedError, Fail):
    """`RunOptions.terminate` was set."""


class EPFail(ArmletError):
    """Never raised, like those that follow. Programs name them in `except` clauses."""


class DeviceReset(ArmletError): ...


class EngineError(ArmletError): ...


class ModelLoadCanceled(ArmletError): ...


class ModelLoaded(ArmletError): ...


class ModelRequiresCompilation(ArmletError): ...


class NoModel(ArmletError): ...


class NotFound(ArmletError): ...


def translated(error: ArmletError, malformed: type[ModelError]) -> ArmletError:
    """The error as ONNX Runtime would raise it. What a `ModelError` becomes depends on what was being done."""
    kinds = {InputError: InvalidArgument, UnsupportedError: NotImplemented, StoppedError: Terminated}
    result = (kinds | {ModelError: malformed}).get(type(error), type(error))(*error.args)
    result.layer = error.layer
    return result


def refused(what: str, advice: str) -> Any:
    """Stands for a class, function or method that armlet lacks. Importing it is harmless, and using it is an error."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplemented(f"armlet does not have ONNX Runtime's {what}: {advice}")  # noqa: F901

    class Refused(type):
        __call__ = refuse

        def __getattr__(cls, name: str) -> Any:
            return type.__getattribute__(cls, name) if name.startswith("_") else refuse()

    return Refused(what, (), {})


def ignored(*_: object, **__: object) -> None:
    """Stands for a call that changes no result."""
