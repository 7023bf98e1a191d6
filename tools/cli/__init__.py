"""The `armlet` command. Each subcommand imports the runtime only when it runs, so that help is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

import armlet
from armlet.errors import ArmletError, InputError, OptionError, UnsupportedError
from armlet.tools.cli.bench import bench
from armlet.tools.cli.compare import compare
from armlet.tools.cli.inspect import inspect
from armlet.tools.cli.machine import cache, compile_model, info
from armlet.tools.cli.profile import profile
from armlet.tools.cli.run import run
from armlet.tools.text import printable

_EXIT_CODES = {click.UsageError: 2, OptionError: 2, UnsupportedError: 4, InputError: 5, ArmletError: 3, OSError: 6}
_INTERRUPTED = 130


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):
        raise
    except KeyboardInterrupt:  # click would exit with 1, which means that a comparison diverged
        raise click.exceptions.Exit(_INTERRUPTED) from None
    except (click.UsageError, ArmletError, OSError) as error:
        message = error.format_message() if isinstance(error, click.UsageError) else str(error)
        lines = message.split("\n") if isinstance(error, UnsupportedError) else [message]  # it lists operators
        failure = click.ClickException("\n".join(map(printable, lines)))
        cause = error.__cause__ if isinstance(error, OptionError) and isinstance(error.__cause__, OSError) else error
        failure.exit_code = next(code for kind, code in _EXIT_CODES.items() if isinstance(cause, kind))  # type: ignore[misc]
        raise failure from error


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _short_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _short_errors():
            return super().invoke(ctx)


@click.group(
    "armlet",
    cls=_Commands,
    commands=[run, inspect, bench, profile, compare, info, compile_model, cache],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(armlet.__version__, message="armlet %(version)s")
def main() -> None:
    """Run, examine and time .tflite, .onnx and .armlet models.

    \b
    Exit codes: 0 done, 1 a comparison diverged, 2 wrong usage, 3 a malformed model,
    4 an unsupported model, 5 a wrong input, 6 a file that cannot be read or written.
    """
