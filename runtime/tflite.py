"""LiteRT's `Interpreter` on armlet: `from armlet.tflite import Interpreter`, and the rest of a script stays."""

from __future__ import annotations

import enum
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from armlet.errors import ArmletError
from armlet.graph import Graph, Tensor
from armlet.model.inputs import open_extents
from armlet.model.loader import private_copy, read_network
from armlet.model.model import Model
from armlet.settings import Settings

Details = dict[str, Any]

_INNER = "\0tensor "  # no model's own name starts so
_VARIABLE_TENSOR = re.compile(r" \(\d+\.\d+\)\Z")  # the reader ends such a state's name with its place in the file


class InterpreterError(ArmletError, ValueError, RuntimeError):
    """Scripts written for LiteRT catch a `ValueError` or a `RuntimeError`."""


class OpResolverType(enum.Enum):
    """BUILTIN_REF selects the ref backend. The others make no difference."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Delegate(NamedTuple):
    backends: tuple[str, ...]
    threads: int | None


def load_delegate(library: str, options: Mapping[str, str] | None = None) -> Delegate:
    """Stands in for Arm NN's delegate, with its choice of CPU backends and threads. No library is opened."""
    if "armnn" not in os.path.basename(library).lower():
        raise InterpreterError(f"armlet takes the place of Arm NN's delegate only, and cannot load {library!r}")
    options = options or {}
    names = [name.strip() for name in options.get("backends", "CpuAcc").split(",")]
    on_cpu = [name for name in names if name not in ("GpuAcc", "GpuFsa")] or ["CpuAcc"]
    # Whatever a delegate declines, the interpreter runs itself.
    backends = tuple(dict.fromkeys([*on_cpu, "CpuRef"]))
    return Delegate(backends, int(options.get("number-of-threads", 0)) or None)


@contextmanager
def _as_interpreter_error() -> Iterator[None]:
    try:
        yield
    except (ArmletError, OSError) as error:
        raise InterpreterError(str(error)) from error


def _other_subgraph(index: int) -> InterpreterError:
    return InterpreterError(f"expected subgraph 0, got {index!r}; get_signature_runner reaches the others")


def _by_index(network: Graph, tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """The tensors under their numbers in the file, which only a name that no other has can tell."""
    metadata: dict[str, Any] = network.metadata
    names = [entry["name"] for entry in metadata.get("tensors", ())]
    counts = Counter(names)
    indices = {name: index for index, name in enumerate(names) if counts[name] == 1}
    return {indices[x.info.name]: x for x in tensors if x.info.name in indices}


def _with_every_tensor(network: Graph) -> Graph:
    """The network with each operator's results among its outputs."""
    returned = set(network.outputs.values())
    inner = _by_index(network, (x for layer in network.layers for x in layer.outputs if x not in returned))
    return replace(network, outputs=network.outputs | {f"{_INNER}{index}": x for index, x in inner.items()})


def _resources_of(model: Model) -> dict[str, np.ndarray]:
    return {name: x for name, x in model.get_state().items() if not _VARIABLE_TENSOR.search(name)}


def _reset_variable_tensors(model: Model) -> None:
    resources = _resources_of(model)
    model.reset_state()
    model.set_state(resources)


class _Resources:
    """A file's resource variables, which pass from one model to the next as sizes and signatures change.

    The other states are variable tensors, such as an LSTM's. Each belongs to one subgraph at one size.
    """

    def __init__(self) -> None:
        self.holder: Model | None = None
        self._values: dict[str, np.ndarray] = {}

    def pass_to(self, model: Model) -> None:
        if self.holder is not None:
            self._values |= _resources_of(self.holder)
        model.set_state(self._values)
        self.holder = model


class _Loan:
    """What the views from `Interpreter.tensor` are based on. It lives as long as any of them, or any slice of one."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__


class Interpreter:
    """`model` is the `armlet.Model` underneath."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        *,
        signature: str | None = None,
        cache: bool | None = None,
        trusted: bool = False,
        **_tuning: bool,
    ) -> None:
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise InterpreterError("expected either `model_path` or `model_content`")
        if unknown := [name for name in _tuning if not name.startswith("experimental_")]:
            raise TypeError(f"Interpreter() got an unexpected keyword argument {unknown[0]!r}")
        is_plain = experimental_op_resolver_type.name == "BUILTIN_REF"
        (chosen, *_) = experimental_delegates or [Delegate(("ref",) if is_plain else ("neon", "ref"), None)]
        if not isinstance(chosen, Delegate):
            raise InterpreterError(f"expected a delegate from armlet.tflite.load_delegate, got {chosen!r}")
        program = Settings.from_environment()
        self._cache = program.caches(source, cache)
        self._settings = Delegate(chosen.backends, chosen.threads or (None if num_threads == -1 else num_threads))
        self._preserves_all = experimental_preserve_all_tensors
        with _as_interpreter_error():
            network: Any = source
            if self._preserves_all:
                network = _with_every_tensor(read_network(source, program.limits, signature))
            self.model = program.load(network, *self._settings, signature=signature, cache=self._cache, trusted=trusted)
        metadata: dict[str, Any] = self.model.metadata
        if metadata.get("format") != "tflite":
            raise InterpreterError("expected a TFLite model, got one of another format")
        self._tensors: list[Details] = metadata["tensors"]
        self._signatures: dict[str, Details] = metadata["signatures"]
        self._source: Any = source
        is_compiled = str(model_path).endswith(".armlet")  # it holds one signature only
        if signature is None and not is_compiled and any(entry["subgraph"] for entry in self._signatures.values()):
            with _as_interpreter_error():  # those load on first use, when the file may have changed or gone
                self._source = private_copy(source, self._cache)
        self._inputs: dict[str, int] = metadata["inputs"]
        self._outputs: dict[str, int] = metadata["outputs"]
        self._output_names = {index: name for name, index in self._outputs.items()}
        self._output_names |= {
            int(x.name[len(_INNER) :]): x.name for x in self.model.outputs if x.name not in self._outputs
        }
        self._other_subgraphs: dict[int, Interpreter] = {}
        self._resources = _Resources()
        self._loans: WeakValueDictionary[int, _Loan] = WeakValueDictionary()
        self._shapes = {name: tuple(self._tensors[index]["shape"]) for name, index in self._inputs.items()}
        self._release()

    def _output_shapes(self) -> dict[str, tuple[int, ...]]:
        """For the present input shapes. Once one is resized, the model takes any extents, and plans as it needs."""
        inputs = self.model.inputs
        if all(x.shape == self._shapes[x.name] for x in inputs):
            return {}
        with _as_interpreter_error():
            opened = {x.name: open_extents(x, self._shapes[x.name]) for x in inputs}
            if any(x.signature != opened[x.name] for x in inputs):
                self.model = self.model.with_shapes(opened)
            return self.model.output_shapes(self._shapes) or {}

    def _release(self) -> None:
        self._is_allocated = False
        self._buffers: dict[int, np.ndarray] = {}
        self._feed: dict[str, np.ndarray] = {}
        self._results: dict[str, np.ndarray] = {}

    def allocate_tensors(self) -> None:
        if self._is_allocated:
            return
        shapes = {x.name: tuple(max(n, 0) for n in x.shape) for x in self.model.outputs} | self._output_shapes()
        _reset_variable_tensors(self.model)
        self._feed = {x.name: np.zeros(self._shapes[x.name], x.dtype) for x in self.model.inputs}
        self._buffers = {self._inputs[name]: array for name, array in self._feed.items()}
        self._results = {x.name: np.zeros(shapes[x.name], x.dtype) for x in self.model.outputs}
        self._is_allocated = True

    def resize_tensor_input(self, input_index: int, tensor_size: Iterable[int], strict: bool = False) -> None:
        """With `strict`, only the axes that the model leaves open may change."""
        shape = tuple(map(int, tensor_size))
        names = [name for name, index in self._inputs.items() if index == input_index]
        if not names or min(shape, default=0) < 0:
            raise InterpreterError(f"expected a shape for one of the inputs {[*self._inputs.values()]}, got {shape}")
        accepted = self._tensors[input_index]["shape_signature"]
        fits = len(shape) == len(accepted) and all(m in (-1, n) for n, m in zip(shape, accepted, strict=True))
        if strict and not fits:
            raise InterpreterError(f"input {names[0]!r}: expected a shape that fits {accepted}, got {list(shape)}")
        if shape != self._shapes[names[0]]:
            if self._loans:
                raise self._stale_view(next(iter(self._loans)))
            self._shapes[names[0]] = shape
            self._release()

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        """Copy the value in. Its shape and type must be the input's."""
        buffer, array = self._buffers.get(tensor_index), np.asarray(value)
        if buffer is None:
            raise self._unreachable(tensor_index, "an input")
        if array.shape != buffer.shape or array.dtype != buffer.dtype:
            wanted, got = (f"{x.dtype}{list(x.shape)}" for x in (buffer, array))
            raise InterpreterError(f"input {self._tensors[tensor_index]['name']!r}: expected {wanted}, got {got}")
        buffer[...] = array

    def invoke(self) -> None:
        if not self._is_allocated:
            raise InterpreterError("call allocate_tensors() before invoke()")
        try:
            if self._resources.holder is not self.model:
                self._resources.pass_to(self.model)
            self._results = self.model.run(self._feed)
        except ArmletError as error:
            raise InterpreterError(str(error)) from error
        if self._loans:
            self._refresh_views()

    def _refresh_views(self) -> None:
        lent = {index: loan.array for index, loan in self._loans.items() if index in self._output_names}
        for index, array in lent.items():
            name = self._output_names[index]
            if array.shape == self._results[name].shape:
                array[...] = self._results[name]
                self._results[name] = array
        if stale := [index for index, array in lent.items() if array is not self._array(index)]:
            raise self._stale_view(stale[0])

    def _stale_view(self, index: int) -> InterpreterError:
        return InterpreterError(
            f"a view of {self._tensors[index]['name']!r} from tensor() is still held, and cannot follow a change of"
            " size; keep the function that tensor() gives, or a copy, and not the array"
        )

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> np.ndarray:
        """A copy of an input, an output, a constant or, with `experimental_preserve_all_tensors`, any other."""
        if subgraph_index:
            raise _other_subgraph(subgraph_index)
        return self._array(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """A function that gives a view of the tensor. A view that is kept follows `invoke`, and forbids resizing."""

        def view() -> np.ndarray:
            array, loan = self._array(tensor_index), self._loans.get(tensor_index)
            if loan is not None and loan.array is not array:
                raise self._stale_view(tensor_index)
            return np.asarray(self._loans.setdefault(tensor_index, loan or _Loan(array)))

        return view

    def _array(self, index: int) -> np.ndarray:
        try:
            return self._results[self._output_names[index]]
        except KeyError:
            if index in self._buffers:
                return self._buffers[index]
            if self._is_allocated and index in self._constants:
                return self._constants[index]
            wanted = "an input, an output or a constant (experimental_preserve_all_tensors=True keeps the rest)"
            raise self._unreachable(
                index, "a tensor with a name of its own" if self._preserves_all else wanted
            ) from None

    @cached_property
    def _constants(self) -> dict[int, np.ndarray]:
        network = self.model.network()
        read = _by_index(network, (x for layer in network.layers for x in layer.inputs))
        return {index: np.broadcast_to(x.value, x.shape) for index, x in read.items() if x.value is not None}

    def _unreachable(self, index: int, wanted: str) -> InterpreterError:
        if not self._is_allocated:
            return InterpreterError("call allocate_tensors() before using a tensor")
        return InterpreterError(f"expected the index of {wanted}, got {index!r}")

    def reset_all_variables(self) -> None:
        """As in LiteRT, resource variables keep their values."""
        for interpreter in (self, *self._other_subgraphs.values()):
            _reset_variable_tensors(interpreter.model)

    def get_input_details(self) -> list[Details]:
        return [self._details(index) for index in self._inputs.values()]

    def get_output_details(self) -> list[Details]:
        return [self._details(index) for index in self._outputs.values()]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        """Unless they are preserved, tensors inside the model keep the shapes that the file gives them."""
        if subgraph_index:
            raise _other_subgraph(subgraph_index)
        return [self._details(index) for index in range(len(self._tensors))]

    def _details(self, index: int) -> Details:
        tensor = self._tensors[index]
        shape = next((self._shapes[name] for name in self._inputs if self._inputs[name] == index), tensor["shape"])
        dtype = np.dtype(tensor["dtype"])
        if self._results and index in self._output_names:
            shape, dtype = self._array(index).shape, self._array(index).dtype
        scales, zero_points = tensor["scales"], tensor["zero_points"]
        return {
            "name": tensor["name"],
            "index": index,
            "shape": np.array(shape, np.int32),
            "shape_signature": np.array(
                tensor["shape_signature"] if -1 in tensor["shape_signature"] else shape, np.int32
            ),
            "dtype": dtype.type,
            "quantization": (scales[0], zero_points[0]) if len(scales) == len(zero_points) == 1 else (0.0, 0),
            "quantization_parameters": {
                "scales": np.array(scales, np.float32),
                "zero_points": np.array(zero_points).astype(np.int32),
                "quantized_dimension": tensor["quantized_dimension"],
                "block_size": 0,
            },
            "sparsity_parameters": {},
        }

    def num_subgraphs(self) -> int:
        metadata: dict[str, Any] = self.model.metadata
        return metadata.get("subgraphs") or 1 + max((x["subgraph"] for x in self._signatures.values()), default=0)

    def experimental_compress_quantization_zero_points(self) -> None:
        """Saves memory in LiteRT, and changes no result."""

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {key: {"inputs": [*x["inputs"]], "outputs": [*x["outputs"]]} for key, x in self._signatures.items()}

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        """Private in LiteRT too, but the only way from a signature's names to tensors' indices."""
        return {key: {side: {**x[side]} for side in ("inputs", "outputs")} for key, x in self._signatures.items()}

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """The key may be left out if the model has one signature."""
        key = next(iter(self._signatures)) if signature_key is None and len(self._signatures) == 1 else signature_key
        if key is None or key not in self._signatures:
            raise InterpreterError(f"expected one of the signatures {list(self._signatures)}, got {key!r}")
        entry = self._signatures[key]
        subgraph = entry["subgraph"]
        if subgraph and subgraph not in self._other_subgraphs:
            other = Interpreter(self._source, None, [self._settings], signature=key, cache=self._cache)
            other._resources, self._other_subgraphs[subgraph] = self._resources, other
        return SignatureRunner(self._other_subgraphs.get(subgraph, self), entry["inputs"], entry["outputs"])


class InterpreterWithCustomOps(Interpreter):
    """An `Interpreter`, as long as it is given no native operators."""

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **others: Any) -> None:
        if custom_op_registerers:
            raise InterpreterError("armlet cannot load native operators; armlet.register_operator adds one in Python")
        super().__init__(**others)


class SignatureRunner:
    """Runs one signature on keyword arguments, whatever their sizes."""

    def __init__(self, interpreter: Interpreter, inputs: dict[str, int], outputs: dict[str, int]) -> None:
        self._interpreter, self._inputs, self._outputs = interpreter, inputs, outputs

    def __call__(self, /, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        interpreter = self._interpreter
        if inputs.keys() != self._inputs.keys():
            raise InterpreterError(f"expected the inputs {list(self._inputs)}, got {list(inputs)}")
        for name, index in self._inputs.items():
            interpreter.resize_tensor_input(index, np.shape(inputs[name]))
        interpreter.allocate_tensors()
        for name, index in self._inputs.items():
            interpreter.set_tensor(index, inputs[name])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._interpreter._details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._interpreter._details(index) for name, index in self._outputs.items()}
