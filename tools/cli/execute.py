"""`armlet exec`."""

import os
import shutil
import signal
import sys
from pathlib import Path

import click
from click.core import ParameterSource

from armlet.tools import startup
from armlet.tools.cli.options import comma_separated, precision_option, trusted_option


@click.command(
    "exec",
    short_help="Run a program on armlet in place of ONNX Runtime and LiteRT.",
    context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True},
)
@click.option("-t", "--threads", type=click.IntRange(min=1), metavar="N", help="In place of the program's choice.")
@click.option(
    "--limit", "limits", metavar="NAME=COUNT", multiple=True, callback=comma_separated, help="A field of Limits."
)
@precision_option
@trusted_option
@click.option("--cache", type=click.Path(file_okay=False, path_type=Path), help="The folder of the compile cache.")
@click.option("--cache-all", is_flag=True, help="Cache the models that the program passes as bytes, too.")
@click.option("--prepare-for", metavar="BOARD", help="Also fill the cache for a name from `armlet info --targets`.")
@click.argument("program", metavar="SCRIPT|-m MODULE|COMMAND [ARGUMENT]...", nargs=-1, type=click.UNPROCESSED)
def execute(
    threads: int | None,
    limits: tuple[str, ...],
    precision: str,
    trusted: bool,
    cache: Path | None,
    cache_all: bool,
    prepare_for: str | None,
    program: tuple[str, ...],
) -> None:
    """Run a Python program, unedited, with armlet as its onnxruntime, tflite_runtime and ai_edge_litert.

    The same holds in its child processes. Whatever follows the program's name is its own, and so is the exit code.

    \b
        armlet exec app.py photo.jpg
        armlet exec --threads 2 -m piper --help
        armlet exec --prepare-for raspberry-pi-5 --cache pi-cache app.py photo.jpg
    """
    command = _command(program)
    if limits:
        from armlet.settings import parse_limits

        parse_limits(limits)  # a mistake is reported here, and not from deep inside the program
    if prepare_for:
        import armlet

        armlet.get_backend("neon").fingerprint(armlet.Options(target=prepare_for))
    source = click.get_current_context().get_parameter_source("precision")  # the variable may be set already
    settings = {
        "ARMLET_THREADS": threads,
        "ARMLET_PRECISION": precision if source != ParameterSource.DEFAULT else None,
        "ARMLET_LIMITS": ",".join(limits),
        "ARMLET_TRUSTED": int(trusted),
        "ARMLET_CACHE_DIR": cache and cache.absolute(),
        "ARMLET_CACHE_ALL": int(cache_all),
        "ARMLET_PREPARE_FOR": prepare_for,
        "PYTHONPATH": os.pathsep.join(filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")])),
    }
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a command would inherit
    os.execve(command[0], command, os.environ | {name: str(value) for name, value in settings.items() if value})


def _command(program: tuple[str, ...]) -> list[str]:
    if not program or program in (("-m",), ("-c",)):
        raise click.UsageError("expected a SCRIPT, -m MODULE or a COMMAND")
    first = program[0]
    if first.startswith("-") and not first.startswith(("-m", "-c")):
        raise click.NoSuchOption(first)
    found = shutil.which(first)
    if found and not first.endswith(".py") and not (os.path.isfile(first) and os.sep not in first):
        return [found, *program[1:]]
    if first.startswith("-") or os.path.exists(first):
        return [sys.executable, *program]
    raise click.UsageError(f"expected a script or a command, got {first!r}, which does not exist")
