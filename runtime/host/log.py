"""Signs of life: the `armlet` logger, and progress on a terminal."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_PATIENCE_SECONDS = 1.0


def info(message: str, *values: object) -> None:
    # Importing logging is slow beside a warm start, and until it is imported nobody can be listening.
    if "logging" in sys.modules:
        import logging

        logging.getLogger("armlet").info(message, *values, stacklevel=2)


@functools.cache
def warn_once(message: str) -> None:
    import logging

    logging.getLogger("armlet").warning("%s", message, stacklevel=2)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A function to call, often, with the count that is done. A bar appears after a second, on a terminal only."""
    start = time.monotonic()
    bar: Any = None

    def report(done: int) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - start > _PATIENCE_SECONDS and _has_terminal():
            bar = _shown_bar(cleanup)
            bar.add_task(title, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, refresh=True)

    with ExitStack() as cleanup:
        yield report


def _has_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # a daemon has none, or has closed it
        return False


def _shown_bar(cleanup: ExitStack) -> Any:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return cleanup.enter_context(
        Progress(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
    )
