"""Running a network on inputs of any shape, through a bounded cache of plans."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from armlet import ops
from armlet.errors import expect, in_layer
from armlet.graph import Graph, Layer, Tensor
from armlet.options import Options
from armlet.plan import Arrays, Observer, Plan, PlannedGraph
from armlet.profiling import Placement
from armlet.registry import get_backend
from armlet.tensor import TensorInfo
from armlet.workload import QueueDescriptor, TensorHandle, WorkingMemory, Workload

if TYPE_CHECKING:
    from armlet.stages import Progress, Trace

CACHED_PLANS = 32


@dataclass(eq=False)
class Stage:
    plan: Plan
    trace: Trace | None = None
    """What the stage leaves open, unless it is the last."""
    dynamic: Callable[[Sequence[np.ndarray]], list[np.ndarray]] | None = None
    placement: tuple[Placement, ...] = ()


def plan_graph(graph: Graph, options: Options) -> PlannedGraph:
    """Optimise core layers of known shape, and give them to backends."""
    from armlet.assignment import assign_backends
    from armlet.passes import optimize

    return assign_backends(optimize(graph, options.limits) if options.optimize else graph, options)


class Executable:
    """A network without state. `network` is called whenever a new plan is needed."""

    def __init__(self, network: Callable[[], Graph], inputs: Mapping[str, TensorInfo], options: Options) -> None:
        self.network = network
        self.inputs = inputs
        self.options = options
        self._stages: OrderedDict[Hashable, Stage] = OrderedDict()
        self._planned_positions: set[int] = set()
        self._loops: dict[Graph, Executable] = {}
        self._depth = 0
        self._planning = threading.RLock()

    def first_stage(self, shapes: tuple[tuple[int, ...], ...]) -> Stage:
        """The stage that takes inputs of these shapes."""

        def progress() -> Progress:
            from armlet.stages import start

            infos = {name: x.replace(shape=shape) for (name, x), shape in zip(self.inputs.items(), shapes, strict=True)}
            return start(self.network(), infos)

        return self._stage(shapes, progress)

    def stages(self) -> list[Stage]:
        return list(self._stages.values())

    def run(
        self, inputs: Arrays, into: Arrays | None = None, observer: Observer | None = None
    ) -> tuple[Arrays, list[Stage]]:
        """The outputs, and the stages that led to them."""
        stage = self.first_stage(tuple([inputs[name].shape for name in self.inputs]))
        path, arrays = [stage], inputs
        while stage.trace:
            arrays = {**arrays, **stage.plan.run(arrays, None, observer)}
            stage = self._next_stage(stage, stage.trace, arrays)
            path.append(stage)
        return stage.plan.run(arrays, into, observer), path

    def _next_stage(self, stage: Stage, trace: Trace, arrays: Arrays) -> Stage:
        question, before = trace.question, trace.progress
        assert question is not None and before is not None
        subjects = [arrays[name] for name in trace.subjects]
        if isinstance(question, Tensor):
            value, info = subjects[0], question.info
            return self._stage(
                (stage, value.tobytes()),
                lambda: replace(before, answers=[*before.answers, [Tensor(info, value.copy())]]),
            )
        assert stage.dynamic is not None
        results = stage.dynamic(subjects)
        names = [f"\0answer {before.position}.{len(before.answers)}.{i}" for i in range(len(results))]
        arrays.update(zip(names, results, strict=True))

        def progress() -> Progress:
            infos = {
                name: TensorInfo(result.shape, result.dtype, tensor.quantization)
                for name, result, tensor in zip(names, results, question.outputs, strict=True)
            }
            return replace(before, infos=before.infos | infos, answers=[*before.answers, list(names)])

        return self._stage((stage, *[result.shape for result in results]), progress)

    def _stage(self, key: Hashable, progress: Callable[[], Progress]) -> Stage:
        try:
            self._stages.move_to_end(key)
            return self._stages[key]
        except KeyError:
            pass
        with self._planning:
            stage = self._stages.get(key) or self._plan_stage(progress())
            self._stages[key] = stage
            # Every stage of one call must fit, however many there are.
            while len(self._stages) > CACHED_PLANS + len(self._planned_positions):
                self._stages.popitem(last=False)
            return stage

    def _plan_stage(self, progress: Progress) -> Stage:
        from armlet.assignment import place
        from armlet.stages import trace

        # Most programs only ever bring one size, so the first gets code of its own. All the others share theirs.
        position = hash((progress.position, len(progress.answers)))
        options = replace(self.options, any_size=self.options.any_size or position in self._planned_positions)
        traced = trace(self.network(), progress, options.limits)
        plan = Plan(plan_graph(traced.graph, options), options)
        self._planned_positions.add(position)
        stage = Stage(plan, placement=plan.planned.placement)
        if traced.question is not None:
            stage.trace = replace(traced, graph=plan.planned.graph)
        if isinstance(layer := traced.question, Layer):
            if isinstance(layer.op, ops.Loop):
                stage.dynamic = self._loop(layer)
            else:
                (placement,) = place([layer], options)
                stage.dynamic = _dynamic_workload(layer, placement.backend, options)
                stage.placement += (placement,)
        return stage

    def _loop(self, layer: Layer) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        op, limits = layer.op, self.options.limits
        assert isinstance(op, ops.Loop)
        infos = {name: x.info for name, x in zip(op.body.inputs, layer.inputs[1:], strict=True)}
        body = self._loops.setdefault(op.body, Executable(lambda: op.body, infos, self.options))
        body._depth = self._depth + 1
        limits.check("nesting", body._depth, "the nesting of loops")

        def trip(arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
            for array, info in zip(arguments, infos.values(), strict=True):
                expect(array.dtype == info.dtype, f"a carried value that stays {info.dtype}", array.dtype)
            return list(body.run(dict(zip(infos, arguments, strict=True)))[0].values())

        def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            with in_layer(layer.name, op.kind):
                return op.run(inputs, trip, limits)

        return run


def _dynamic_workload(
    layer: Layer, backend: str, options: Options
) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    inputs, outputs = ([TensorHandle(x.info) for x in side] for side in (layer.inputs, layer.outputs))
    factory = get_backend(backend).create_workload_factory(options)
    workload = factory.create_workload(QueueDescriptor(layer.op, inputs, outputs, layer.name))

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        memory = WorkingMemory(dict(zip(inputs, arrays, strict=True)))
        workload.execute_async(memory)
        return [memory[handle] for handle in outputs]

    return run


class GraphWorkload(Workload):
    """A composite layer, run as the layers that define it, all on one backend."""

    def __init__(self, descriptor: QueueDescriptor, backend: str, options: Options) -> None:
        super().__init__(descriptor)
        layer = descriptor.as_layer()
        variable = {x: handle for x, handle in zip(layer.inputs, descriptor.inputs, strict=True) if x.value is None}
        graph = Graph(
            {str(i): x for i, x in enumerate(variable)}, {str(i): x for i, x in enumerate(layer.outputs)}, [layer]
        )
        self._inputs = dict(zip(graph.inputs, variable.values(), strict=True))
        infos = {name: x.info for name, x in graph.inputs.items()}
        self._executable = Executable(lambda: graph, infos, replace(options, backends=(backend,)))
        self._executable.first_stage(tuple(info.shape for info in infos.values()))

    def execute_async(self, working_memory: WorkingMemory) -> None:
        results, _ = self._executable.run({name: working_memory[handle] for name, handle in self._inputs.items()})
        for handle, result in zip(self.descriptor.outputs, results.values(), strict=True):
            working_memory.write(handle, result)
