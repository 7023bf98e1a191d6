"""Loading object code into this process."""

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

from armlet.backends.neon.program import Code

_addresses: dict[str, int] = {}
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def _engine() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Workers may still be running this code while the interpreter shuts down, so it is never unloaded.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def load_code(code: Sequence[Code]) -> list[int]:
    """The address of each function. One that is loaded already, for any model, is not loaded again."""
    from llvmlite.binding import ObjectFileRef

    with _lock:
        new = {symbol: data for symbol, data in code if symbol not in _addresses}
        if new:
            engine = _engine()
            for data in new.values():
                engine.add_object_file(ObjectFileRef.from_data(bytes(data)))
            engine.finalize_object()
            _addresses.update({symbol: engine.get_function_address(symbol) for symbol in new})
    return [_addresses[symbol] for symbol, _ in code]
