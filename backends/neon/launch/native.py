"""Loading object code into this process."""

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

from armlet.backends.neon.program import Code
from armlet.host.forking import Locked


class Loader(Locked):
    """The code that this process has loaded. Workers may run it while the interpreter shuts down, so it stays."""

    def __init__(self) -> None:
        super().__init__()
        self._addresses: dict[str, int] = {}

    @functools.cached_property
    def _engine(self) -> Any:
        from llvmlite import binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        return engine

    def load(self, code: Sequence[Code]) -> list[int]:
        """The address of each function. One that is loaded already, for any model, is not loaded again."""
        from llvmlite.binding import ObjectFileRef

        with self.lock:
            if new := {symbol: data for symbol, data in code if symbol not in self._addresses}:
                for data in new.values():
                    self._engine.add_object_file(ObjectFileRef.from_data(bytes(data)))
                self._engine.finalize_object()
                self._addresses.update({symbol: self._engine.get_function_address(symbol) for symbol in new})
        return [self._addresses[symbol] for symbol, _ in code]


LOADER = Loader()
# A child forked in the middle of loading would inherit LLVM's lock, with no thread to release it.
os.register_at_fork(before=lambda: LOADER.lock.acquire(), after_in_parent=lambda: LOADER.lock.release())
