"""The neon backend's workloads and their factory."""

import operator
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from armlet import ops
from armlet.backend.interface import WorkloadFactory
from armlet.backend.profiling import Event
from armlet.backend.workload import DirectCall, QueueDescriptor, TensorHandle, WorkingMemory, Workload
from armlet.backends.neon.detection import host
from armlet.backends.neon.launch.direct import arrays_are_as_expected, builtin_function
from armlet.backends.neon.launch.job import Job, LoadedProgram
from armlet.backends.neon.program import Program
from armlet.backends.neon.targets import TARGETS
from armlet.errors import OptionError
from armlet.graph import Graph, numbered
from armlet.host.memory import contiguous


class NeonWorkloadFactory(WorkloadFactory):
    def build(self, descriptor: QueueDescriptor) -> Workload:
        threads = self.options.thread_count
        if isinstance(descriptor.op, Program):
            return ProgramWorkload(descriptor, descriptor.op, descriptor.inputs, threads)
        if not descriptor.op.reads_data:
            return HandleWorkload(descriptor)
        layer = descriptor.as_layer()
        variable = {x: handle for x, handle in zip(layer.inputs, descriptor.inputs, strict=True) if x.value is None}
        program = self.backend.precompile(Graph(numbered(variable), numbered(layer.outputs), [layer]), self.options)
        assert isinstance(program, Program)
        return ProgramWorkload(descriptor, program, list(variable.values()), threads)


class HandleWorkload(Workload):
    """Rank and Shape, whose answer is in the input's tensor handle."""

    def __init__(self, descriptor: QueueDescriptor) -> None:
        super().__init__(descriptor)
        (source,), (self._output,) = descriptor.inputs, descriptor.outputs
        answer = source.info.rank if isinstance(descriptor.op, ops.Rank) else source.info.shape
        self._answer = np.array(answer, self._output.info.dtype)

    def execute(self) -> None:
        try:
            self._output.array[...] = self._answer
        except ValueError:  # read-only, which the ordinary way explains
            super().execute()

    def execute_async(self, working_memory: WorkingMemory) -> None:
        working_memory.write(self._output, self._answer)


class ProgramWorkload(Workload):
    """Any number of layers as one native call."""

    def __init__(
        self, descriptor: QueueDescriptor, program: Program, inputs: Sequence[TensorHandle], threads: int
    ) -> None:
        super().__init__(descriptor)
        target = TARGETS[program.target]._replace(wanted_system=program.system)
        if not host().runs(target):
            raise OptionError(
                f"this machine ({host().cpu}) cannot run the target {target.name} for {target.system}: "
                f"its own is {host().target.name} for {host().target.system}"
            )
        self.program, self._inputs, self._threads = program, inputs, threads
        self._loaded = LoadedProgram(program, threads)

    @cached_property
    def _loaded_for_timing(self) -> LoadedProgram:
        return LoadedProgram(self.program, self._threads, each_phase=True)

    @cached_property
    def _bound_jobs(self) -> list[Job]:
        """A job on the descriptor's own arrays, which never move, unless kernels need copies of them."""
        given, arrays = self._arrays(WorkingMemory({handle: handle.array for handle in self.descriptor.outputs}))
        if any(map(operator.is_not, given, arrays)):
            return []
        job = Job(self._loaded)
        job.bind(arrays)
        return [job]

    def execute(self) -> None:
        try:
            job = self._bound_jobs.pop()
        except IndexError:
            return super().execute()
        try:
            job.run()
        finally:
            self._bound_jobs.append(job)

    def execute_async(self, working_memory: WorkingMemory) -> None:
        self._run(working_memory, timed=False)

    def profile(self, working_memory: WorkingMemory, backend: str) -> list[Event]:
        start = time.perf_counter()
        stamps = self._run(working_memory, timed=True).tolist()
        return [
            Event(phase.title, phase.layers, backend, start + begin, end - begin, phase.multiply_adds)
            for phase, begin, end in zip(self.program.phases, stamps, stamps[1:], strict=False)
        ]

    def _run(self, memory: WorkingMemory, timed: bool) -> Any:
        loaded = self._loaded_for_timing if timed else self._loaded
        job = memory.scratch.get(self)
        if job is None or job.loaded is not loaded:
            job = memory.scratch[self] = Job(loaded)
        given, arrays = self._arrays(memory)
        job.bind(arrays)
        result = (job.timed if timed else job.run)()
        for output, written in list(zip(given, arrays, strict=True))[len(self._inputs) :]:
            if written is not output:
                output[...] = written
        return result

    def _arrays(self, memory: WorkingMemory) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The inputs and outputs as given, and as kernels take them."""
        inputs = [handle.checked(memory[handle]) for handle in self._inputs]
        outputs = [handle.checked(memory.output(handle)) for handle in self.descriptor.outputs]
        arrays = [contiguous(x) for x in inputs]
        for output in outputs:
            # Kernels write some elements twice, and read their inputs in between.
            in_place = contiguous(output) is output and not any(np.may_share_memory(output, x) for x in arrays)
            arrays.append(output if in_place else np.empty(output.shape, output.dtype))
        return inputs + outputs, arrays

    def direct_call(self, inputs: Sequence[str], outputs: Sequence[str]) -> DirectCall | None:
        if len(inputs) != len(self._inputs) or not arrays_are_as_expected():
            return None
        return builtin_function(Job(self._loaded), [*inputs, *outputs])
