"""Running a network on inputs of any shape, through a bounded cache of plans."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np

from armlet import ops
from armlet.backend.profiling import Event, Placement
from armlet.backend.registry import get_backend
from armlet.backend.workload import QueueDescriptor, TensorHandle, WorkingMemory
from armlet.errors import UnsupportedError, expect, in_layer
from armlet.execution.plan import Arrays, Observer, Plan
from armlet.graph import Graph, Layer, Tensor
from armlet.graph.tensor import TensorInfo
from armlet.host import cache
from armlet.host.forking import Locked
from armlet.host.memory import contiguous, peak_bytes, return_freed_memory
from armlet.options import Options
from armlet.planning.planned import Pause, PlannedGraph, PlannedSegment, Progress, lifetimes
from armlet.storage.codec import encode
from armlet.storage.plans import PlanStore

if TYPE_CHECKING:
    from armlet.passes.journal import Journal

CACHED_PLANS = 32
IDLE_ARENA_BYTES = 32 << 20
"""What plans other than the latest may keep. Waking one that needs more costs little beside running it."""

DynamicCall = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


@dataclass(eq=False)
class Segment:
    name: str
    """A digest of the shapes and values that lead here, which is the same in every process."""
    start: Progress
    plan: Plan
    placement: tuple[Placement, ...]
    pause: Pause | None
    dynamic: DynamicCall | None
    """Runs the layer that the segment pauses at, on its inputs that are not constant."""

    @property
    def subjects(self) -> tuple[str, ...]:
        return self.pause.subjects if self.pause else ()


def optimized(graph: Graph, options: Options, journal: Journal | None = None) -> Graph:
    from armlet.passes import Journal, optimize

    return optimize(graph, options.limits, journal or Journal(options.rewrites)) if options.optimize else graph


def plan_graph(graph: Graph, options: Options) -> PlannedGraph:
    """Optimise core layers of known shape, and give them to backends."""
    from armlet.planning.assignment import assign_backends

    graph = optimized(graph, options)
    needed = peak_bytes(lifetimes(graph).values()) + sum(x.info.nbytes for x in graph.outputs.values())
    options.limits.check("arena_bytes", needed, "the working memory of one call, in bytes,")
    return assign_backends(graph, options)


def plan_segment(network: Graph, progress: Progress, options: Options) -> PlannedSegment:
    from armlet.planning.assignment import place
    from armlet.planning.segments import trace

    traced = trace(network, progress, options.limits)
    planned, pause = plan_graph(traced.graph, options), traced.pause
    if pause is None or not isinstance(layer := pause.question, Layer):
        return PlannedSegment(planned, pause)
    if not isinstance(layer.op, ops.Loop):
        return PlannedSegment(planned, pause, place([layer], options)[0])
    captured = [(x.dtype, x.quantization, x.value) for x in layer.inputs[1 + layer.op.carried :]]
    carried = [(x.dtype, x.quantization) for x in layer.inputs[: 1 + layer.op.carried]]
    try:
        body = encode((layer.op.body, carried, captured), {}, options.backends)
    except UnsupportedError:  # it has a layer class of the user's own, so it is never stored, or shared
        body = f"unique {time.monotonic_ns()} {id(layer)}"
    return PlannedSegment(planned, pause, loop_body=body)


class Executable(Locked):
    """A network without state. `network` is called whenever a new plan is needed."""

    def __init__(
        self,
        network: Callable[[], Graph],
        inputs: Mapping[str, TensorInfo | Tensor],
        options: Options,
        store: PlanStore | None = None,
        scope: tuple[str, ...] = (),
    ) -> None:
        """An input that is given as a tensor is that constant. `scope` names the loop bodies that this lies in."""
        super().__init__()
        self.network = network
        self.inputs = inputs
        self.options = options
        self._variables = {name: x for name, x in inputs.items() if isinstance(x, TensorInfo)}
        self._store = store or PlanStore()
        self._scope = scope
        self._segments: OrderedDict[Hashable, Segment] = OrderedDict()
        self._first_at: dict[str, tuple[str, list[tuple[int, ...]]]] = {}
        self._loops: WeakValueDictionary[str, Executable] = WeakValueDictionary()

    def first_segment(self, shapes: tuple[tuple[int, ...], ...]) -> Segment:
        """The segment that takes inputs of these shapes."""
        if segment := self._known(shapes):
            return segment
        infos = {name: x.replace(shape=shape) for (name, x), shape in zip(self._variables.items(), shapes, strict=True)}
        for name, info in infos.items():
            self.options.limits.check("tensor_bytes", info.nbytes, f"the size in bytes of the input {name!r}")
        live = {i: x if isinstance(x, Tensor) else name for i, (name, x) in enumerate(self.inputs.items())}
        return self._add(shapes, Progress(0, live, infos))

    def segments(self) -> list[Segment]:
        return list(self._segments.values())

    def optimized_graph(self, segment: Segment, journal: Journal | None = None) -> Graph:
        from armlet.planning.segments import trace

        return optimized(trace(self.network(), segment.start, self.options.limits).graph, self.options, journal)

    def run(
        self, arrays: Arrays, into: Arrays | None = None, observer: Observer | None = None
    ) -> tuple[Arrays, list[Segment]]:
        """The outputs, and the segments that led to them. `arrays` gains what those before the last computed."""
        segment = self.first_segment(tuple([arrays[name].shape for name in self._variables]))
        path = [segment]
        while segment.pause:
            arrays.update(segment.plan.run(arrays, None, observer))
            segment = self._next_segment(segment, segment.pause, arrays, observer)
            path.append(segment)
        return segment.plan.run(arrays, into, observer), path

    def _next_segment(self, segment: Segment, pause: Pause, arrays: Arrays, observer: Observer | None) -> Segment:
        question, before = pause.question, pause.progress
        subjects = [arrays[name] for name in pause.subjects]
        if isinstance(question, Tensor):
            key: Hashable = segment.name, subjects[0].tobytes()
            return self._known(key) or self._add(
                key, replace(before, answers=[*before.answers, [Tensor(question.info, subjects[0].copy())]])
            )
        assert segment.dynamic is not None
        start = time.perf_counter()
        results = segment.dynamic(subjects)
        if observer and observer.events is not None:
            backend = "runtime" if isinstance(question.op, ops.Loop) else segment.placement[-1].backend
            observer.events.append(
                Event(question.op.kind, (question.name,), backend, start, time.perf_counter() - start)
            )
        if observer and observer.callback:
            observer.callback(question, results)
        names = [f"\0answer {before.position}.{len(before.answers)}.{i}" for i in range(len(results))]
        arrays.update(zip(names, results, strict=True))
        key = segment.name, *[(result.shape, result.dtype.char) for result in results]
        if known := self._known(key):
            return known
        infos = {
            name: TensorInfo(result.shape, result.dtype, tensor.quantization)
            for name, result, tensor in zip(names, results, question.outputs, strict=True)
        }
        return self._add(key, replace(before, infos=before.infos | infos, answers=[*before.answers, list(names)]))

    def _known(self, key: Hashable) -> Segment | None:
        try:
            self._segments.move_to_end(key)
            segment = self._segments[key]
        except KeyError:
            return None
        return segment if segment.plan.is_awake else None

    def _add(self, key: Hashable, progress: Progress) -> Segment:
        """Plan the segment or wake it, at the cost of those that were used longest ago."""
        with self.lock:
            is_new = key not in self._segments
            if is_new:
                self._segments[key] = self._create(key, progress)
            segment = self._segments[key]
            # Every segment of one call must fit, however many there are.
            needed = len(self._first_at)
            while len(self._segments) > CACHED_PLANS + needed:
                self._segments.popitem(last=False)
            kept = 0
            for other in self.segments()[-needed - 1 :: -1]:
                kept += other.plan.arena_bytes if other.plan.is_awake else 0
                if kept > IDLE_ARENA_BYTES:
                    other.plan.sleep()
            if is_new:
                return_freed_memory()
            if not segment.plan.is_awake:
                segment.plan.wake()
            return segment

    def _create(self, key: Hashable, progress: Progress) -> Segment:
        name = cache.digest(repr((self._scope, key)).encode()).hex()
        position = repr((self._scope, progress.position, len(progress.answers)))
        # Most programs only ever bring one size, so the first gets code of its own. All the others share theirs.
        items = [info.shape[1:] for info in progress.infos.values()]
        first_name, first_items = self._first_at.get(position, (name, items))
        options = self.options
        if not options.any_size and name != first_name:
            options = replace(options, any_size="batch" if items == first_items else True)
        planned = self._store.fetch(name, position, options, lambda each: plan_segment(self.network(), progress, each))
        dynamic = None
        if planned.pause and isinstance(layer := planned.pause.question, Layer):
            if planned.dynamic:
                dynamic = _dynamic_workload(layer, planned.dynamic.backend, options)
            else:
                dynamic = self._loop(layer, planned.loop_body)
        segment = Segment(name, progress, Plan(planned.planned, options), planned.placement, planned.pause, dynamic)
        self._first_at.setdefault(position, (name, items))
        return segment

    def _loop(self, layer: Layer, body_name: str) -> DynamicCall:
        op, limits = layer.op, self.options.limits
        assert isinstance(op, ops.Loop)
        limits.check("nesting", len(self._scope) + 1, "the nesting of loops")
        # Captured constants stay constant in the body, so that they are folded and packed once.
        inputs: dict[str, TensorInfo | Tensor] = {
            name: x if i >= op.carried and x.value is not None else x.info
            for i, (name, x) in enumerate(zip(op.body.inputs, layer.inputs[1:], strict=True))
        }
        scope = (*self._scope, body_name)
        body = self._loops.setdefault(body_name, Executable(lambda: op.body, inputs, self.options, self._store, scope))

        def trip(arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
            for array, x in zip(arguments, inputs.values(), strict=True):
                if array.dtype != x.dtype:
                    expect(False, f"a carried value that stays {x.dtype}", array.dtype)
            return list(body.run(dict(zip(inputs, arguments, strict=True)))[0].values())

        def run(variables: Sequence[np.ndarray]) -> list[np.ndarray]:
            given = iter(variables)
            arrays = [next(given) if x.value is None else x.value for x in layer.inputs]
            arrays[: 1 + op.carried] = [contiguous(x) for x in arrays[: 1 + op.carried]]
            with in_layer(layer.name, op.kind):
                return op.run(arrays, trip, limits)

        return run


def _dynamic_workload(layer: Layer, backend: str, options: Options) -> DynamicCall:
    inputs = [TensorHandle.of(x) for x in layer.inputs]
    outputs = [TensorHandle(x.info) for x in layer.outputs]
    variables = [handle for handle in inputs if not handle.constant]
    factory = get_backend(backend).create_workload_factory(options)
    workload = factory.create_workload(QueueDescriptor(layer.op, inputs, outputs, layer.name))

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        memory = WorkingMemory(dict(zip(variables, arrays, strict=True)))
        workload.execute_async(memory)
        return [memory[handle] for handle in outputs]

    return run
