"""The state of lowering one graph."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from armlet import ops
from armlet.backends.neon.kernels.base import Kernel
from armlet.backends.neon.lowering.terms import Lazy
from armlet.backends.neon.lowering.views import Buffer, View
from armlet.backends.neon.program import SCRATCH, SLACK, Band
from armlet.backends.neon.targets import Target
from armlet.graph import Graph, Layer, Tensor
from armlet.host.memory import aligned
from armlet.options import Options


class Fixed(int):
    """A field whose value is compiled into the kernel."""


Fields = Mapping[str, Any]
"""Each is an int, a `Fixed`, a view, or an array that becomes a constant."""
STATUS = View(Buffer(24), np.dtype(np.int64), (3,), (1,))
FALL_BACK = STATUS._replace(offset=2)
"""Set once a faster method has met numbers that it may get wrong. Steps with it as `only_if` then redo the work."""


class Rows(NamedTuple):
    """A step that can run in a chain: it writes `output` row by row, from the rows of `source` that `band` names."""

    band: Band
    output: View
    source: View


@dataclass(eq=False)
class Call:
    """A step, before it has code and addresses."""

    kernel: Kernel
    fields: dict[str, int | View]
    tasks: int
    grain: int
    cycles: int
    layers: tuple[Layer, ...]
    rows: Rows | None = None
    multiply_adds: int = 0

    def buffers(self) -> list[Buffer]:
        return [value.buffer for value in self.fields.values() if isinstance(value, View)]


@dataclass(eq=False)
class Context:
    graph: Graph
    target: Target
    options: Options
    calls: list[Call] = field(default_factory=list)
    views: dict[Tensor, View] = field(default_factory=dict)
    lazy: dict[Tensor, Lazy] = field(default_factory=dict)
    """Tensors that exist only as terms, to be computed inside the kernel of their readers."""
    destinations: dict[Tensor, View] = field(default_factory=dict)
    """Where a tensor should be written to save a copy: in an output, or in its part of a concatenation."""
    copies: dict[View, View] = field(default_factory=dict)
    constants: dict[tuple[Any, ...], View] = field(default_factory=dict)
    """The arrays that calls were given, by type, shape and checksum."""
    layers: tuple[Layer, ...] = ()
    """The layers that new calls stand for."""
    notes: dict[Layer, str] = field(default_factory=dict)
    failures: list[tuple[str, str, str]] = field(default_factory=list)
    scratch_bytes: int = 0

    def view(self, tensor: Tensor) -> View:
        if tensor not in self.views:
            assert tensor.value is not None
            self.views[tensor] = View.of(tensor.value)
        return self.views[tensor]

    def constant(self, array: np.ndarray) -> View:
        """Equal arrays are kept once: an unrolled loop packs the same weights at every turn."""
        view = View.of(array)
        data = _bytes_of(view)
        known = self.constants.setdefault((view.dtype, view.shape, view.strides, zlib.crc32(data.data)), view)
        return known if known is view or np.array_equal(_bytes_of(known), data) else view

    def output(self, tensor: Tensor, suits: Callable[[View], bool] = lambda view: view.is_dense) -> View:
        """Where to write a tensor: its destination, if the kernel can, or else a new buffer."""
        destination = self.destinations.get(tensor)
        self.views[tensor] = (
            destination if destination is not None and suits(destination) else View.new(tensor.shape, tensor.dtype)
        )
        return self.views[tensor]

    @property
    def any_size(self) -> bool:
        """Whether new calls must share code with other sizes. To a convolution, another batch is only more rows."""
        varies = self.options.any_size
        return not any(isinstance(layer.op, ops.Conv) for layer in self.layers) if varies == "batch" else bool(varies)

    def size(self, value: int) -> int:
        """A size that depends on the input's: compiled in, unless other sizes are to share the code."""
        return int(value) if self.any_size else Fixed(value)

    def scratch(self, *parts: tuple[int, DTypeLike]) -> list[View]:
        """Memory of each thread's own, for the length of one call: a view for each (count, type)."""
        views, offset = [], 0
        for count, dtype in parts:
            view = View.new((count,), dtype, SCRATCH)
            views.append(view._replace(offset=offset // view.dtype.itemsize))
            offset += aligned(view.nbytes + 2 * SLACK)
        self.scratch_bytes = max(self.scratch_bytes, offset)
        return views

    def failure(self, messages: Sequence[str]) -> int:
        """The status that reports the first of these messages. The others' follow it."""
        layer = self.layers[-1]
        self.failures += [(layer.name, layer.op.kind, message) for message in messages]
        return len(self.failures) - len(messages) + 1

    def emit(
        self,
        kernel: Kernel,
        fields: Fields,
        tasks: int,
        cycles: float,
        grain: int = 1,
        rows: Rows | None = None,
        multiply_adds: int = 0,
    ) -> None:
        members = {name: self.constant(x) if isinstance(x, np.ndarray) else x for name, x in fields.items()}
        if tasks:
            self.calls.append(Call(kernel, members, tasks, grain, int(cycles), self.layers, rows, multiply_adds))


def _bytes_of(constant: View) -> np.ndarray:
    return np.ravel(np.asarray(constant.buffer.value)).view(np.uint8)


def linear_rows(output: View, source: View, tasks: int) -> Rows | None:
    """For a step whose tasks run through image rows in order, each of which needs only the same row of `source`."""
    count = int(np.prod(output.shape[:-2]))
    if len(output.shape) < 3 or not source.is_dense or tasks % count or source.size % count:
        return None
    needs = (np.arange(count)[:, None] + [0, 1]) * (source.nbytes // count)
    return Rows(Band(tasks // count, output.nbytes // count, needs), output, source)
