"""Every error that a model, an input or an option can cause."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ArmletError(Exception):
    """Base of every error caused by a model, an input or an option."""

    layer: str | None = None


class ModelError(ArmletError):
    """The file or network is malformed."""


class UnsupportedError(ArmletError):
    """The model is valid, but armlet or the chosen backends cannot run it."""


class InputError(ArmletError):
    """The data passed to a model or workload does not fit it."""


class OptionError(ArmletError):
    """An option has a value that armlet does not know."""


class LimitError(ArmletError):
    """The model goes past one of `Limits`, or needs more memory than there is."""


class CompilerError(ArmletError):
    """The compiler's process failed, or could not be started."""


class ClosedError(ArmletError):
    """The model was used after `close`."""


class StoppedError(ArmletError):
    """The call was told to stop before it was done."""


def expect(holds: object, expected: str, got: object) -> None:
    """Raise a `ModelError` that says what was expected and what came, unless the condition holds."""
    if not holds:
        raise ModelError(f"expected {expected}, got {got}")


@contextmanager
def in_layer(name: str, kind: str) -> Iterator[None]:
    """Name the layer in any `ArmletError` raised inside, unless an inner one is named or an option is at fault."""
    try:
        yield
    except ArmletError as error:
        if error.layer is None and not isinstance(error, OptionError):
            error.layer = name
            error.args = (f"layer {name!r} ({kind}): {error}",)
        raise


def out_of_memory(error: MemoryError) -> LimitError:
    return LimitError(f"the model needs more memory than there is{f': {error}' if str(error) else ''}")


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(error) from error


@contextmanager
def needing_packages(work: str) -> Iterator[None]:
    """Around an import of what a board's small installation leaves out."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"{work} needs the package {error.name!r}, which is not installed. Without it, armlet runs only what is in "
            "its cache, or in a .armlet file for this machine that is loaded with trusted=True"
        ) from error


@contextmanager
def malformed(what: str) -> Iterator[None]:
    """The last guard around Python code that interprets a model's own numbers and names."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        ModuleNotFoundError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise ModelError(f"{what} is malformed: {error!r:.300}") from error


def unsupported_operators(refusals: Iterable[tuple[str, str, str]]) -> UnsupportedError:
    """One error for a whole model, from the (operator, layer name, reason) of each layer that was refused."""
    counts: Counter[tuple[str, str]] = Counter()
    first_layer: dict[tuple[str, str], str] = {}
    for operator, layer, reason in refusals:
        counts[operator, reason] += 1
        first_layer.setdefault((operator, reason), layer)
    lines = [
        f"  {repr(operator)[1:-1]} x{count} (first in layer {first_layer[operator, reason]!r}): {reason}"
        for (operator, reason), count in counts.items()
    ]
    error = UnsupportedError("\n".join(["the model has unsupported operators:", *lines]))
    error.layer = next(iter(first_layer.values()))
    return error
