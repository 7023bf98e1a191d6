"""A kernel's loop nest, which is numba's share of the work. One serves every specialisation, in any model."""

from typing import Any, NamedTuple

from armlet.backends.neon.kernels.base import Field, Unit

ARGUMENTS = tuple(map(Field, ("frame", "bases", "first", "last")))


class LoopNest(NamedTuple):
    text: str
    """An LLVM module, in which the staged functions are only declared."""
    name: str
    """Of its function, which has numba's convention: `int32 (result, exception, decoded frame, *named fields)`."""
    returns: bool


def closure_of(function: Any) -> dict[str, Any]:
    cells = function.__closure__ or ()
    return {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, cells, strict=True)}


def named_fields(function: Any, unit: Unit) -> tuple[Field, ...]:
    """Those that the loop nest itself reads."""
    fields = ARGUMENTS + unit.fields
    return tuple(field._replace(fixed=None) for field in fields if field.name in function.__code__.co_names)


def outline(unit: Unit) -> str:
    """Text that is equal for all the units that numba would compile to the same loop nest."""
    function: Any = unit.kernel.build(unit.target)
    place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
    integers = [value for value in closure_of(function).values() if isinstance(value, int)]
    return repr((place, integers, named_fields(function, unit), unit.target.family))
