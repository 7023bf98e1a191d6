"""Giving one queue descriptor to both factories, with every buffer that neon touches against a guard page.

`python -m tests.backends.parity COUNT [FIRST_SEED [TARGET [KERNEL]]]` runs more cases than the tests do.
"""

import contextlib
import ctypes
import dataclasses
import mmap
import os
import sys
from unittest import mock

import numpy as np

from armlet import Options, QueueDescriptor, TensorHandle, WorkingMemory, get_backend
from armlet.backends.neon import workloads
from armlet.backends.neon.detection import host
from armlet.backends.neon.launch import job
from armlet.backends.neon.targets import TARGETS
from armlet.graph import Graph, Layer, Tensor
from armlet.graph.sizes import Symbols
from armlet.host import memory
from tests.backends.cases import CASES, Draw

EMULATED = "QEMU_CPU" in os.environ

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def runnable_targets():
    """Compiling under emulation is slow, and CI emulates one core for each Arm target."""
    return [host().target.name] if EMULATED else [name for name, target in TARGETS.items() if host().runs(target)]


def guarded_bytes(nbytes, at_end=True):
    """Memory that ends, or starts, where a page that may not be touched does."""
    page = mmap.PAGESIZE
    usable = -(-nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
    for offset in (0, page + usable):
        assert _mprotect(memory.ctypes.data + offset, page, 0) == 0
    start = page + (usable - nbytes) * at_end
    return memory[start : start + nbytes]


def guarded(array, at_end):
    copy = guarded_bytes(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@contextlib.contextmanager
def guard_pages(at_end):
    """Guards for weights, the arena and scratch memory. The smallest step is also shared between threads."""

    def load(program, *arguments):
        constants = tuple(guarded(constant, at_end) for constant in program.constants)
        return job.LoadedProgram(dataclasses.replace(program, constants=constants), *arguments)

    def allocate(nbytes):
        return guarded_bytes(-(-nbytes // 8) * 8, at_end)

    def reserve(arena, name, nbytes):
        """Exactly what is asked for, where an arena would keep a larger block."""
        blocks = vars(arena).setdefault("guarded", {})
        if name not in blocks or blocks[name].nbytes != -(-nbytes // 8) * 8:
            blocks[name] = allocate(nbytes)
        return blocks[name], blocks[name].ctypes.data

    with (
        mock.patch.object(job, "allocate", allocate),
        mock.patch.object(memory.Arena, "reserve", reserve),
        mock.patch.object(workloads, "LoadedProgram", load),
        mock.patch.object(job, "CYCLES_PER_MEMBER", 1),
    ):
        yield


def assert_same(got, want, scale=1.0):
    """Integers are the same bytes. Floats agree to rounding, relative to the largest, and in every NaN and infinity."""
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, strict=True)
        return
    rounding = max(8 * np.finfo(want.dtype).eps, 1e-6) if want.dtype != np.float16 else 2e-3
    largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
    np.testing.assert_allclose(got, want, rtol=2 * rounding, atol=rounding * scale * min(largest, 100), strict=True)


def opened(graph, symbols):
    """The same layers, with a symbol for each extent of the inputs that is not 0 or 1."""
    extents = {n: symbols.new(n, 2, 2**62) for x in graph.inputs.values() for n in x.shape if n > 1}
    new = {x: Tensor(x.info.replace(shape=[extents.get(n, n) for n in x.shape])) for x in graph.inputs.values()}
    layers = []
    for layer in graph.layers:
        inputs = tuple(new.get(x, x) for x in layer.inputs)
        infos = layer.op.output_infos([x.info for x in inputs], layer.outputs[0].info)
        new |= {x: Tensor(info) for x, info in zip(layer.outputs, infos, strict=True)}
        layers.append(Layer(layer.op, inputs, tuple(new[x] for x in layer.outputs), layer.name))
    inputs, outputs = ({name: new.get(x, x) for name, x in side.items()} for side in (graph.inputs, graph.outputs))
    return Graph(inputs, outputs, layers)


def _with_symbols(descriptor, symbols):
    layer = descriptor.as_layer()
    variables = {str(i): x for i, x in enumerate(layer.inputs) if x.value is None}
    (layer,) = opened(Graph(variables, {}, [layer]), symbols).layers
    return QueueDescriptor(layer.op, *([TensorHandle.of(x) for x in side] for side in (layer.inputs, layer.outputs)))


def check(generate, rng, target):
    """Run one case on both backends, and give the names of the kernels that neon used."""
    draw = Draw(rng)
    case = generate(draw)
    outputs = [TensorHandle(info) for info in case.op.output_infos([x.info for x in case.inputs], case.like)]
    descriptor = QueueDescriptor(case.op, case.inputs, outputs)
    support = get_backend("neon").supports(descriptor.as_layer())
    described = f"{case.op} on {[str(x.info) for x in case.inputs]} to {outputs[0].info}"
    assert bool(support) != case.declined, f"neon {'took' if support else f'declined ({support.reason})'} {described}"
    if case.declined:
        return set()
    get_backend("ref").create_workload_factory().create_workload(descriptor).execute()
    options, at_end = Options(target=target, threads=draw.number(1, 3)), draw.chance(0.8)
    arrays = [guarded(x.array, at_end) for x in case.inputs]
    results = [guarded(draw.array(x.info.shape, x.info.dtype), at_end) for x in outputs]
    try:
        with guard_pages(at_end):
            with Symbols().active() as symbols:
                descriptor = _with_symbols(descriptor, symbols) if draw.chance(0.3) else descriptor
                workload = get_backend("neon").create_workload_factory(options).create_workload(descriptor)
            given = WorkingMemory()
            given.is_planned = any(x.info.is_symbolic for x in descriptor.inputs)
            given.arrays = dict(zip([*descriptor.inputs, *descriptor.outputs], arrays + results, strict=True))
            given.sizes = [0, *symbols.hints[1:]]
            workload.execute_async(given)
        for result, output in zip(results, outputs, strict=True):
            assert_same(result, output.array, scale=2)
    except Exception as error:
        error.add_note(f"{described}, {options}")
        raise
    return {name for phase in workload.program.phases for name in phase.title.split("+")}


def main(count, first="0", target="", kernel=""):
    import faulthandler
    import traceback

    faulthandler.enable()
    failures = 0
    for name, generators in CASES.items():
        for generate in generators if kernel in (name, "") else ():
            for seed in range(int(first), int(first) + int(count)):
                try:
                    check(generate, np.random.default_rng(seed), target or None)
                except Exception as error:
                    failures += 1
                    print(
                        name,
                        generate.__name__,
                        seed,
                        "".join(traceback.format_exception(error, limit=-3, chain=False)),
                        flush=True,
                    )
    print(f"{failures} failed")
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
