"""What the tools show of this backend: its code, and how fast this core can go."""

import time

import numpy as np

from armlet import ops
from armlet.backend.workload import QueueDescriptor, TensorHandle, WorkingMemory
from armlet.backends.neon.backend import NeonBackend
from armlet.backends.neon.compiler import library
from armlet.backends.neon.detection import chosen_target
from armlet.backends.neon.kernels.base import Unit
from armlet.backends.neon.lower import lower
from armlet.backends.neon.lowering.linking import unit_of
from armlet.graph import Graph, numbered
from armlet.graph.sizes import any_symbols
from armlet.graph.tensor import TensorInfo
from armlet.options import Options


def assembly(graph: Graph, target: str | None = None, precision: str = "float32") -> list[tuple[str, str]]:
    """A title and the assembly of each distinct kernel for those core layers of the graph that neon takes."""
    options = Options(target=target, precision=precision)
    layers = [layer for layer in graph.layers if NeonBackend().supports(layer)]
    made = {x for layer in layers for x in layer.outputs}
    wanted = [*graph.outputs.values(), *(x for layer in set(graph.layers).difference(layers) for x in layer.inputs)]
    inputs = dict.fromkeys(x for layer in layers for x in layer.inputs if x not in made and x.value is None)
    outputs = dict.fromkeys(x for x in wanted if x in made)
    with any_symbols():
        context = lower(Graph(numbered(inputs), numbered(outputs), layers), chosen_target(options), options)
    names: dict[Unit, dict[str, None]] = {}
    for call in context.calls:
        names.setdefault(unit_of(call, context.target), {}).update(dict.fromkeys(layer.name for layer in call.layers))
    texts = library.assembly(names)
    return [(f"{type(unit.kernel).__name__}: {', '.join(users)}", texts[unit]) for unit, users in names.items()]


def peak_gops(integer: bool) -> float:
    """The best rate of one core on a matrix product that stays in cache, counting a multiply-add as two."""
    options = Options(threads=1)
    rows, depth, columns = 120, 512 if integer else 128, 48
    x = TensorHandle.wrap(np.ones((rows, depth), chosen_target(options).dot_input if integer else np.float32))
    weights = TensorHandle.wrap(np.ones((depth, columns), np.int8 if integer else np.float32), constant=True)
    output = TensorHandle(TensorInfo((rows, columns), np.int32 if integer else np.float32))
    factory = NeonBackend().create_workload_factory(options)
    workload, memory = factory.create_workload(QueueDescriptor(ops.MatMul(), [x, weights], [output])), WorkingMemory()
    best, end = np.inf, time.perf_counter() + 0.1
    while time.perf_counter() < end:
        best = min(best, sum(event.seconds for event in workload.profile(memory, "neon")))
    return 2e-9 * rows * depth * columns / best
