"""Object code for kernels: from the cache, or compiled once each on every core."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from armlet.backends.neon.kernels.base import Unit
from armlet.backends.neon.program import Code
from armlet.backends.neon.version import compiler_digest
from armlet.host import cache
from armlet.host.cpus import usable_cpus
from armlet.host.sources import source_digest

# A helper process must import numba first, which takes as long as compiling this many kernels.
_KERNELS_PER_HELPER = 8
_MEMORY_PER_HELPER = 400 << 20

# A child forked in the middle of a kernel would inherit numba's and LLVM's locks, with no thread to release them.
_compiling = threading.RLock()
os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release)


def symbol_of(unit: Unit) -> str:
    target = (unit.target.name, unit.target.arch, unit.target.system)
    text = repr((source_digest("armlet.backends"), compiler_digest(), target, unit.kernel, unit.fields))
    return f"{type(unit.kernel).__name__}_{cache.digest(text.encode()).hex()}"


def compile_units(units: Iterable[Unit]) -> dict[Unit, Code]:
    symbols = {unit: symbol_of(unit) for unit in dict.fromkeys(units)}
    found = {unit: bytes(stored) for unit, symbol in symbols.items() if (stored := cache.read(symbol)) is not None}
    pending = deque(unit for unit in symbols if unit not in found)

    def work(compile_one: Callable[[Unit, str], bytes]) -> None:
        for unit in _drain(pending):
            found[unit] = compile_one(unit, symbols[unit])
            cache.write(symbols[unit], found[unit])
            advance()

    if pending:
        with _progress(len(pending)) as advance:
            with _helpers(_helper_count(len(pending)), work):
                try:
                    work(_compile_here)
                finally:
                    pending.clear()  # after Ctrl-C or an error, the helpers stop too
            pending.extend(unit for unit in symbols if unit not in found)  # what a helper took and then died on
            work(_compile_here)
    return {unit: Code(symbol, found[unit]) for unit, symbol in symbols.items()}


def _compile_here(unit: Unit, symbol: str) -> bytes:
    with _compiling:
        from armlet.backends.neon.compiler.codegen import object_code

        return object_code(unit, symbol)


def _drain(pending: deque[Unit]) -> Iterator[Unit]:
    with contextlib.suppress(IndexError):
        while True:
            yield pending.popleft()


def _helper_count(kernels: int) -> int:
    if getattr(sys, "frozen", False) or not sys.executable:
        return 0
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(usable_cpus() - 1, kernels // _KERNELS_PER_HELPER, memory // _MEMORY_PER_HELPER - 1)


@contextlib.contextmanager
def _helpers(count: int, work: Callable[[Callable[[Unit, str], bytes]], None]) -> Iterator[None]:
    """Processes that share in the work, because numba and llvmlite each compile one thing at a time."""
    command = [sys.executable, "-P", "-m", "armlet.backends.neon.compiler.codegen"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}

    def drive() -> None:
        pipe = subprocess.PIPE
        with (
            contextlib.suppress(OSError, EOFError, pickle.UnpicklingError),
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment) as helper,
        ):

            def compile_one(*request: object) -> bytes:
                assert helper.stdin and helper.stdout
                helper.stdin.write(pickle.dumps(request))
                helper.stdin.flush()
                return pickle.load(helper.stdout)

            try:
                assert helper.stdout
                pickle.load(helper.stdout)
                work(compile_one)
            finally:
                helper.kill()

    threads = [threading.Thread(target=drive, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    yield
    for thread in threads:
        thread.join()


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Compiling kernels", total=total)
        yield lambda: bar.advance(task)
