"""A loaded network."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from armlet.backend.profiling import Event, Placement
from armlet.backend.workload import DirectCall
from armlet.errors import ArmletError, ClosedError, InputError, ModelError, out_of_memory, within_memory
from armlet.execution.executable import Bound, Executable
from armlet.execution.plan import Arrays, Observer, Plan
from armlet.graph import Graph, Layer
from armlet.graph.formulas import bound as bound_size
from armlet.graph.tensor import Shape, TensorInfo
from armlet.host.cpus import usable_cpus
from armlet.host.forking import Locked
from armlet.model.copies import COPIES
from armlet.model.inputs import (
    Shapes,
    accept_outputs,
    can_write_in_place,
    check_named_axes,
    deliver,
    resized,
)
from armlet.model.ports import Choice, Ports
from armlet.model.shortcut import ModelMemory, repeat_call, with_state
from armlet.options import Options, QueueOptions
from armlet.storage.plans import PlanStore, StoredPlans
from armlet.storage.source import Sendable, Source

if TYPE_CHECKING:
    from armlet.model.scheduler import Future, Scheduler
    from armlet.passes.journal import Entry, Journal

_COPY_OUTPUTS_UP_TO_BYTES = 1 << 15  # copying this much is quicker than pointing kernels at the caller's arrays
_NO_LOCK = nullcontext()


class Model(Locked):
    """What `armlet.load` gives. Any number of threads may use it at once."""

    def __init__(
        self,
        source: Source | Graph,
        options: Options,
        shapes: Shapes | None = None,
        use_cache: bool = True,
        queue: QueueOptions | None = None,
        store: PlanStore | None = None,
        choice: Choice | None = None,
    ) -> None:
        super().__init__()
        source = source if isinstance(source, Source) else Source(source)
        interface = source.interface
        self.options = options
        self._identity = COPIES.add(self)
        """The same in every copy that was unpickled from this model."""
        self._inputs = resized(interface.inputs, shapes)
        self.inputs: list[TensorInfo] = list(self._inputs)
        self._ports = ports = Ports(interface, self._inputs, choice or Choice())
        self.outputs: list[TensorInfo] = [x.replace(shape=None) if shapes else x for x in ports.outputs]
        self._shapes = {x.name: x.signature if x.ranked else None for x in self._inputs if x.name in (shapes or ())}
        self._use_cache = use_cache
        self._queue = queue or QueueOptions()
        self._names_bind = interface.binding_names and any(x.is_open for x in self._inputs)
        self._memory = ModelMemory(ports.initial)
        store = store or (StoredPlans(source.container, use_cache, source.trusted) if source.container else PlanStore())
        executable = Executable(partial(ports.stateless, source), ports.infos, options, store, name=repr(ports.choice))
        self._loaded: tuple[Source, Executable] | None = source, executable
        self._scheduler: Scheduler | None = None
        self._direct: DirectCall | None = None
        self._stream_direct: Callable[[ModelMemory, Any], Arrays | None] | None = None
        self._copies_outputs = False
        self._path: list[Bound] = []
        self._prepared_for: list[Bound] = []
        if not any(info.is_open for info in self._inputs):  # files often leave the outputs' shapes out
            planned = self.output_shapes({info.name: info.shape for info in ports.required}) or {}
            self.outputs = [
                x
                if x.name not in planned or (x.ranked and x.shape == planned[x.name])
                else x.replace(shape=planned[x.name])
                for x in self.outputs
            ]

    def run(self, inputs: Any, outputs: Any = None, memory: ModelMemory | None = None) -> Arrays:
        """Run on a dict of arrays, or on the only input, and give the outputs in the model's order.

        They are fresh arrays, except for those that `outputs` supplies. `memory` picks the stream whose state is used.
        """
        direct = self._direct
        if direct is not None and outputs is None and memory is None:
            results = direct(inputs)
            if results is not None:
                return results
        elif direct is not None and memory is None and self._copies_outputs:
            supplied, results = accept_outputs(outputs, self.outputs), direct(inputs)
            if results is not None:
                deliver(results, supplied)
                return results
        return self._run(inputs, outputs, memory)

    def submit(
        self,
        inputs: Any,
        outputs: Any = None,
        memory: ModelMemory | None = None,
        *,
        priority: str = "medium",
        timeout: float | None = None,
    ) -> Future:
        """Queue a call at "high", "medium" or "low" priority. The inputs are copied, and errors go to the future.

        While the queue is full this waits, and after `timeout` seconds raises `LimitError`.
        """
        from armlet.model.scheduler import Future, Scheduler

        with self.lock:
            self._open()
            if self._scheduler is None:
                # One worker keeps a stream's calls in order.
                spare = 1 if self._memory.initial else max(usable_cpus() // self.options.thread_count, 1)
                self._scheduler = Scheduler(self._queue.size, self._queue.workers or spare)
        try:
            arrays = {name: x.copy() for name, x in self._ports.accept(inputs, self.options.limits).items()}
        except ArmletError as error:
            failed = Future()
            failed.set_exception(error.with_traceback(None))
            return failed
        return self._scheduler.submit(partial(self.run, arrays, outputs, memory), priority, timeout)

    def with_shapes(self, shapes: Shapes) -> Model:
        """A new model with other input shapes, in the initial state. The file is not read again."""
        resized(self._inputs, shapes)  # refuses what is not a dict of shapes
        return self._another({**self._shapes, **(shapes or {})}, self._ports.choice)

    def with_outputs(self, outputs: Iterable[str]) -> Model:
        """A new model that computes only these of the file's outputs, in the initial state."""
        return self._another(self._shapes, Choice.of(outputs, dict(self._ports.choice.carry)))

    def _another(self, shapes: Shapes, choice: Choice) -> Model:
        with within_memory():
            return Model(self._open()[0], self.options, shapes, self._use_cache, self._queue, choice=choice)

    def create_working_memory(self) -> ModelMemory:
        """A handle for one stream of calls, which starts from the initial state."""
        return ModelMemory(self._memory.initial)

    def reset_state(self, memory: ModelMemory | None = None) -> None:
        self._stream(memory).reset_state()

    def get_state(self) -> Arrays:
        """The present value of each state, by name. The arrays must not be written."""
        with self._memory.lock:
            return self._ports.exported(self._memory.state)

    def set_state(self, values: Arrays) -> None:
        """Take over the values of those states that this model has, from another model's `get_state`."""
        with self._memory.lock:
            self._memory.state = self._memory.state | self._ports.imported(values, self.options.limits)

    def close(self) -> None:
        """Finish the queued calls, and release the weights and working memory."""
        COPIES.release(self._identity)
        with self.lock:
            scheduler = self._scheduler
        if scheduler is not None:
            scheduler.close()
        with self.lock:
            self._loaded = self._direct = self._stream_direct = None
            self._path, self._prepared_for = [], []

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{x.name!r}: {x}" for x in side) for side in (self.inputs, self.outputs))
        return f"<armlet.Model {inputs} -> {outputs}>"

    def __enter__(self) -> Model:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt and self._scheduler is not None:
            self._scheduler.close(drain=False)
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self.options, self._shapes, self._use_cache, self._queue, self._ports.choice
        return _unpickled, (self._identity, self._open()[0].parcel, *settings, self.get_state())

    def _twin(self, state: Arrays) -> Model | None:
        """A model with the same plans, and a state and a queue of its own. None if this one is closed."""
        twin = object.__new__(Model)
        with self.lock:
            vars(twin).update(vars(self))
        Locked.__init__(twin)
        twin.inputs, twin.outputs = list(self.inputs), list(self.outputs)
        twin._scheduler = twin._direct = twin._stream_direct = None
        twin._prepared_for = []
        twin._memory = ModelMemory(dict(self._memory.initial))
        twin.set_state(state)
        return twin if twin._loaded else None

    def profile(self, inputs: Any, memory: ModelMemory | None = None) -> list[Event]:
        """Run once, and give an event for each workload."""
        events: list[Event] = []
        self._run(inputs, None, memory, Observer(events=events))
        return events

    def debug(
        self, inputs: Any, callback: Callable[[Layer, list[np.ndarray]], None], memory: ModelMemory | None = None
    ) -> Arrays:
        """Run each layer on its own, without rewrites, and show the callback its outputs."""
        usual = self._open()[1]
        plain = Executable(usual.network, usual.inputs, replace(self.options, optimize=False))
        return self._run(inputs, None, memory, Observer(callback=callback), plain)

    @property
    def has_every_plan(self) -> bool:
        """Whether the present plan serves every call, since no shape is open or depends on data."""
        last = self.plans[-1].planned.graph.outputs if self.plans else {}
        return not any(info.is_open for info in self._inputs) and all(info.name in last for info in self.outputs)

    @property
    def metadata(self) -> dict[str, object]:
        """What the source format carries and no layer needs."""
        return self._open()[0].metadata

    @property
    def plans(self) -> list[Plan]:
        """The plan of each segment of the latest call; before any, of the first if the input shapes are fixed."""
        return [bound.plan for bound in self._path]

    @property
    def placement(self) -> list[Placement]:
        """For each layer of `plans`: its backend, and why an earlier choice declined it."""
        return [entry for bound in self._path for entry in bound.variant.planned.placement]

    @property
    def arena_bytes(self) -> int:
        """The working memory of one call through `plans`."""
        return max((bound.plan.arena_bytes(bound.sizes) for bound in self._path), default=0)

    @property
    def weight_bytes(self) -> int:
        """The size of the constants of `plans`, as their backends hold them."""
        return sum(plan.weight_bytes for plan in self.plans)

    def network(self) -> Graph:
        """The network as it was read or built."""
        return self._open()[0].network()

    def optimized_graphs(self, journals: list[Journal] | None = None) -> list[Graph]:
        """For each of `plans`, its core layers after the rewrites and before any backend merged them."""
        graphs = []
        for i, (segment, variant, _, sizes) in enumerate(self._path):
            planner = self._open()[1].planner(segment, variant.conditions.example, variant.conditions.varied)
            graphs.append(planner.optimized_graph(self.options, sizes, journals[i] if journals else None))
        return graphs

    def rewrites(self) -> list[Entry]:
        """Each rewrite that led to `optimized_graphs`, and the reason of each that nearly applied."""
        from armlet.passes import Journal

        journals = [Journal(self.options.rewrites) for _ in self._path]
        self.optimized_graphs(journals)
        return [entry for journal in journals for entry in journal.entries]

    def output_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape] | None:
        """Plan for inputs of these shapes, and give those of the outputs, unless they depend on data."""
        state = self._memory.state
        if any(x is None for x in state.values()):
            return None
        with within_memory():
            bound = self._open()[1].prepare({**shapes, **{name: x.shape for name, x in state.items()}})
        self._path = [bound] if bound else []
        if bound:
            bound.plan.arena_bytes(bound.sizes)  # which checks the limit
        return None if bound is None or bound.variant.planned.pause else bound.plan.output_shapes(bound.sizes)

    def _open(self) -> tuple[Source, Executable]:
        loaded = self._loaded
        if loaded is None:
            raise ClosedError("the model is closed")
        return loaded

    def _stream(self, memory: ModelMemory | None) -> ModelMemory:
        if memory is not None and not (isinstance(memory, ModelMemory) and memory.initial is self._memory.initial):
            raise InputError(f"expected memory from this model's create_working_memory(), got {memory!r}")
        return memory or self._memory

    def _run(
        self,
        inputs: Any,
        outputs: Any,
        memory: ModelMemory | None,
        observer: Observer | None = None,
        executable: Executable | None = None,
    ) -> Arrays:
        stream, direct = self._stream(memory), self._stream_direct
        if memory and direct and outputs is None and not observer and (results := direct(memory, inputs)):
            return results
        arrays: Arrays = {}
        try:
            arrays = self._ports.accept(inputs, self.options.limits)
            if self._names_bind:
                check_named_axes(arrays, self._inputs)
            supplied = {} if outputs is None else accept_outputs(outputs, self.outputs)
            into = {name: x for name, x in supplied.items() if can_write_in_place(x, arrays.values())}
            with stream.lock if stream.initial else _NO_LOCK:
                if stream.initial:  # a wrong array must be found before the state is updated in place
                    into = {name: _like(x) for name, x in supplied.items() if name not in into} | into
                feed = self._ports.with_state(arrays, stream.state)
                results, path = (executable or self._open()[1]).run(feed, into, observer)
                if supplied:
                    deliver(results, supplied)
                if stream.initial:
                    stream.state = self._ports.next_state(results)
        except MemoryError as error:
            raise out_of_memory(error) from error
        except ModelError as error:
            if arrays:
                check_named_axes(arrays, self._inputs)  # the likelier cause
                if sizes := {x.name: arrays[x.name].shape for x in self._inputs if x.is_open and x.name in arrays}:
                    error.args = (f"{error}; the model may not take inputs of the shapes {sizes}",)
            raise
        if executable is None:
            self._remember(path, feed)
        return results

    def _remember(self, path: list[Bound], arrays: Arrays) -> None:
        """Prepare for the next call being like this one, if its plan serves one size, or the last was like it too."""
        last, self._path = self._path, path if self._loaded else []
        if len(path) > 1 or (path != last and path[0].variant.conditions.varied) or (loaded := self._loaded) is None:
            return
        if path == self._prepared_for:
            return
        self._prepared_for, names = path, [info.name for info in self._ports.required]
        arena = loaded[1].arenas.take()
        direct = repeat_call(path[0], arrays, [*names, *self._memory.initial], arena)
        if direct is None:
            loaded[1].arenas.give(arena)
        stream_direct = None
        if direct and self._memory.initial:
            stream_direct = with_state(direct, names)
            direct = partial(stream_direct, self._memory)
        elif direct:
            stream_direct = partial(_ignoring_memory, direct)
        output_bytes = bound_size(
            sum(x.info.nbytes for x in path[0].plan.planned.graph.outputs.values()), path[0].sizes
        )
        with self.lock:
            # With state, a wrong output array must be found before the call, not after it.
            self._copies_outputs = output_bytes <= _COPY_OUTPUTS_UP_TO_BYTES and not self._memory.initial
            if self._loaded is not None:
                self._direct, self._stream_direct = direct, stream_direct


def _unpickled(
    name: str,
    parcel: Sendable,
    options: Options,
    shapes: Shapes,
    use_cache: bool,
    queue: QueueOptions,
    choice: Choice,
    state: Arrays,
) -> Model:
    known = COPIES.find(name)
    twin = known and known._twin(state)
    if twin is None:
        with within_memory():
            known = Model(parcel.opened(use_cache), options, shapes, use_cache, queue, choice=choice)
        known._identity = name
        COPIES.keep(name, known)
        twin = known._twin(state)
    return twin


def _like(x: np.ndarray) -> np.ndarray:
    return np.empty(x.shape, x.dtype.newbyteorder("="))


def _ignoring_memory(direct: DirectCall, memory: ModelMemory, inputs: Any) -> Arrays | None:
    return direct(inputs)
