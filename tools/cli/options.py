"""The arguments and options that several subcommands share, and what they stand for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import armlet
from armlet.errors import InputError, ModelError

if TYPE_CHECKING:
    from armlet.tools.feeds import Feed

Command = Callable[..., Any]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)


def comma_separated(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(word.strip() for value in values for word in value.split(","))


def _numbers(text: str) -> tuple[float, ...]:
    numbers = tuple(map(float, text.split(",")))
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"expected finite numbers, got {text!r}")
    return numbers


json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
backends_option = click.option(
    "-c",
    "--compute",
    "--backends",
    "backends",
    metavar="NAMES",
    multiple=True,
    default=["neon,ref"],
    callback=comma_separated,
    help="Backends in order of preference. CpuAcc is neon, and CpuRef is ref.  [default: neon,ref]",
)
threads_option = click.option(
    "-t",
    "--threads",
    "--number-of-threads",
    "threads",
    type=click.IntRange(min=0),
    metavar="N",
    default=0,
    help="Threads for one inference. 0, the default, takes every CPU.",
)
shapes_option = click.option(
    "-s",
    "--shape",
    "shapes",
    metavar="[NAME=]1x3x8x8",
    multiple=True,
    help="An input's size, in place of the model's own.",
)
target_option = click.option(
    "--target",
    metavar="NAME",
    help="A board, core or instruction set from `armlet info --targets`.  [default: this one]",
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["float32", "float16"]),
    default="float32",
    help="float16 trades digits for speed and memory.  [default: float32]",
)
trusted_option = click.option("--trusted", is_flag=True, help="Run the machine code in a .armlet file.")
signature_option = click.option("--signature", metavar="KEY", help="Which of a TFLite model's signatures to use.")


@dataclass(frozen=True)
class Request:
    """A model, and the inputs to run it on."""

    path: Path
    inputs: tuple[str, ...]
    backends: tuple[str, ...]
    threads: int
    precision: str
    signature: str | None
    trusted: bool
    shapes: tuple[str, ...]
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    bgr: bool
    sample_rate: int | None
    quantize_input: bool
    seed: int

    def load(self) -> armlet.Model:
        threads, shapes = self.threads or None, self.chosen_shapes()
        return armlet.load(
            self.path,
            self.backends,
            threads,
            shapes=shapes,
            signature=self.signature,
            trusted=self.trusted,
            precision=self.precision,
        )

    def sized_inputs(self) -> list[armlet.TensorInfo]:
        """The inputs at the chosen sizes, found without compiling anything."""
        from armlet.model.loader import read_network
        from armlet.tools.feeds import with_shapes

        inputs = read_network(self.path, signature=self.signature).inputs
        return with_shapes([x.info.replace(name=name) for name, x in inputs.items()], self.shapes)

    def chosen_shapes(self) -> dict[str, tuple[int, ...]] | None:
        return {info.name: info.shape for info in self.sized_inputs() if info.ranked} if self.shapes else None

    def feed(self, inputs: list[armlet.TensorInfo], partial: bool = False) -> Feed:
        from armlet.tools.feeds import read_feed
        from armlet.tools.media import Preprocessing

        settings = Preprocessing(self.mean or (), self.std or (), self.bgr, self.sample_rate, self.quantize_input)
        return read_feed(inputs, self.inputs, settings, self.seed, partial)


_REQUEST_PARAMETERS = [
    click.argument("path", metavar="MODEL", type=EXISTING_FILE),
    click.argument("inputs", metavar="[INPUT]...", nargs=-1),
    backends_option,
    threads_option,
    precision_option,
    signature_option,
    trusted_option,
    shapes_option,
    click.option("--mean", type=_numbers, metavar="M[,M,M]", help="Images become (pixel - mean) / std."),
    click.option("--std", type=_numbers, metavar="S[,S,S]", help="Pixels go from 0 to 255."),
    click.option("--bgr", is_flag=True, help="The model takes blue first."),
    click.option("--sample-rate", type=click.IntRange(1, 10**6), metavar="HZ", help="Resample sound to this rate."),
    click.option("-q", "--quantize-input", is_flag=True, help="Numbers for a quantised input are real values."),
    click.option("--seed", type=click.IntRange(min=0), metavar="N", default=0, help="The seed of random inputs."),
]


def takes_request(command: Command) -> Command:
    """Give a command the parameters of a `Request`, gathered into its first argument."""

    @functools.wraps(command)
    def gathered(**given: Any) -> Any:
        request = Request(**{field.name: given.pop(field.name) for field in fields(Request)})
        try:
            return command(request, **given)
        except ModelError as error:
            if error.layer is None or request.shapes or not any(x.is_open for x in request.sized_inputs()):
                raise
            raise InputError(f"{error}; choose the sizes of open inputs with -s") from error

    wrapped: Command = gathered
    for parameter in reversed(_REQUEST_PARAMETERS):
        wrapped = parameter(wrapped)
    return wrapped
