"""`armlet.install()`: imports of ONNX Runtime and LiteRT give the drop-ins."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from armlet.errors import OptionError

VERSIONS = {"onnxruntime": "1.32.0", "ai_edge_litert": "2.5.1", "tflite_runtime": "2.14.0"}
"""The releases whose interfaces the drop-ins follow. Programs compare these numbers to learn what they may call."""

_PACKAGES = {
    "onnxruntime": "armlet.onnxruntime",
    "onnxruntime.capi": None,
    "ai_edge_litert": None,
    "tflite_runtime": None,
}
_MODULES = _PACKAGES | {
    "onnxruntime.capi._pybind_state": "armlet.onnxruntime.capi",
    "onnxruntime.capi.onnxruntime_pybind11_state": "armlet.onnxruntime.capi",
    "onnxruntime.capi.onnxruntime_inference_collection": "armlet.onnxruntime.capi",
    "ai_edge_litert.interpreter": "armlet.tflite",
    "tflite_runtime.interpreter": "armlet.tflite",
}
_OTHER_ENGINES = ("ai_edge_litert.compiled_model", "ai_edge_litert.litert_wrapper")


def install() -> None:
    """From now on, `onnxruntime`, `tflite_runtime` and `ai_edge_litert` are armlet's drop-ins, installed or not."""
    if _FINDER in sys.meta_path:
        return
    if loaded := [name for name in VERSIONS if sys.modules.get(name)]:
        raise OptionError(
            f"armlet.install() came too late: {loaded[0]} is already imported, and whatever imported it would go on"
            " using it. Call armlet.install() before the other imports, or start the program with `armlet exec`"
        )
    sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Finds and loads the modules of `_MODULES`. A drop-in is only imported when a program asks for it."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if name in _MODULES:
            spec = ModuleSpec(name, self, origin="armlet", is_package=name in _PACKAGES)  # type: ignore[arg-type]
            if name == package and (real := PathFinder.find_spec(name)):
                # Tools that run no model, such as onnxruntime.quantization, still come from the real package.
                spec.submodule_search_locations = real.submodule_search_locations or []
            return spec
        if name in _OTHER_ENGINES:
            raise ModuleNotFoundError(f"armlet has no {name}: use {package}.interpreter.Interpreter", name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual kind of module will do."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if source := _MODULES[name]:
            drop_in = import_module(source)
            public = {key: x for key, x in vars(drop_in).items() if not key.startswith("_")}
            vars(module).update(public, __file__=drop_in.__file__)
        if name in VERSIONS:
            vars(module).update(__version__=VERSIONS[name])
        for child in _MODULES:  # programs reach `onnxruntime.capi.x` without importing it
            if child.rpartition(".")[0] == name and name.startswith("onnxruntime"):
                import_module(child)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Libraries also ask `importlib.metadata` whether an engine is there, and in which version."""
        name = (getattr(context, "name", None) or "").lower().replace("-", "_")
        if name not in VERSIONS:
            return
        from importlib.metadata import Distribution

        class DropIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return f"Name: {name}\nVersion: {VERSIONS[name]}\n" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                raise FileNotFoundError(f"armlet stands in for {name}, and has none of its files")

        yield DropIn()


_FINDER = _Finder()
