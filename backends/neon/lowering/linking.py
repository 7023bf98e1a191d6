"""From lowered calls to a `Program`: memory is planned, code is compiled, and frames are written."""

import numpy as np

from armlet.backends.neon.compiler.library import compile_units
from armlet.backends.neon.kernels import launcher
from armlet.backends.neon.kernels.base import Field, Unit
from armlet.backends.neon.lowering.chains import Chain, find_chains
from armlet.backends.neon.lowering.context import STATUS, Call, Context, Fixed
from armlet.backends.neon.lowering.views import Buffer, View
from armlet.backends.neon.program import (
    ABSOLUTE,
    ARENA,
    SLOT_BITS,
    STATUS_BYTES,
    WINDOWS,
    Launcher,
    Phase,
    Program,
    Step,
)
from armlet.backends.neon.targets import Target
from armlet.host.memory import Lifetime, plan_arena


def unit_of(call: Call, target: Target) -> Unit:
    def field(name: str, value: int | View) -> Field:
        if isinstance(value, View):
            return Field(name, value.dtype.name)
        return Field(name, fixed=int(value) if isinstance(value, Fixed) else None)

    return Unit(call.kernel, tuple(field(name, value) for name, value in call.fields.items()), target)


def _launcher_units(target: Target) -> list[Unit]:
    slide = Unit(launcher.Slide(), (Field("slot"), Field("offset")), target)
    run, share, worker, direct = (
        Unit(kernel(), (), target) for kernel in (launcher.Run, launcher.Share, launcher.Worker, launcher.Direct)
    )
    return [run, share, worker, slide, direct]


def _place_buffers(chains: list[Chain]) -> tuple[dict[Buffer, tuple[int, int]], int]:
    """The slot and offset of each intermediate buffer, and the size of the arena."""
    places = {STATUS.buffer: (ARENA, 0)}
    lifetimes: dict[Buffer, Lifetime] = {}
    for time, chain in enumerate(chains):
        places |= {
            call.rows.output.buffer: (slot, 0)
            for call, slot in zip(chain.calls[:-1], WINDOWS, strict=False)
            if call.rows
        }
        for buffer in (buffer for call in chain.calls for buffer in call.buffers()):
            if buffer.slot == ARENA and buffer.value is None and buffer not in places:
                lifetimes[buffer] = lifetimes.get(buffer, Lifetime(buffer.nbytes, time, time))._replace(last=time)
    offsets, size = plan_arena(lifetimes)
    return places | {buffer: (ARENA, STATUS_BYTES + offset) for buffer, offset in offsets.items()}, STATUS_BYTES + size


def link(context: Context) -> Program:
    graph, target, chains = context.graph, context.target, find_chains(context)
    places, arena_bytes = _place_buffers(chains)
    context.options.limits.check("arena_bytes", arena_bytes + context.scratch_bytes, "the working memory in bytes")
    units = {call: unit_of(call, target) for call in context.calls}
    code = compile_units([*_launcher_units(target), *units.values()])
    numbers = {unit: number for number, unit in enumerate(code)}
    frames: list[int] = []
    constants: dict[Buffer, int] = {}
    relocations: list[tuple[int, int]] = []

    def step(call: Call, chained: bool) -> Step:
        start = len(frames)
        for value in call.fields.values():
            if isinstance(value, View):
                slot, offset = places.get(value.buffer, (value.buffer.slot, 0))
                if value.buffer.value is not None:
                    slot = ABSOLUTE
                    relocations.append((len(frames), constants.setdefault(value.buffer, len(constants))))
                frames.append(offset + value.offset * value.dtype.itemsize << SLOT_BITS | slot)
            elif not isinstance(value, Fixed):
                frames.append(value)
        return Step(
            numbers[units[call]], start, call.tasks, call.grain, call.rows.band if chained and call.rows else None
        )

    phases = []
    for calls, band_rows in chains:
        layers = dict.fromkeys(layer for call in calls for layer in call.layers)
        title = "+".join(type(call.kernel).__name__ for call in calls)
        for layer in layers if len(calls) > 1 else ():
            context.notes[layer] = "; ".join(filter(None, [context.notes.get(layer), f"depth first in {title}"]))
        steps = tuple(step(call, len(calls) > 1) for call in calls)
        cycles, work = sum(call.cycles for call in calls), sum(call.multiply_adds for call in calls)
        phases.append(
            Phase(steps, band_rows, cycles, title, tuple(dict.fromkeys(layer.name for layer in layers)), work)
        )
    computed = {layer for call in context.calls for layer in call.layers}
    return Program(
        inputs=tuple(x.info for x in graph.inputs.values()),
        outputs=tuple(x.info for x in graph.outputs.values()),
        fusion=tuple(context.notes.get(x, "" if x in computed else "addressing only") for x in graph.layers),
        target=target.name,
        system=target.system,
        code=tuple(code.values()),
        launcher=Launcher(*(numbers[unit] for unit in _launcher_units(target))),
        phases=tuple(phases),
        frames=np.array(frames, np.int64),
        constants=tuple(buffer.value for buffer in constants if buffer.value is not None),
        relocations=np.array(relocations, np.int64).reshape(-1, 2),
        arena_bytes=arena_bytes,
        scratch_bytes=context.scratch_bytes,
        failures=tuple(context.failures),
    )
