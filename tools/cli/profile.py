"""`armlet profile`."""

import json
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from armlet.backend.profiling import Event
from armlet.tools.cli.options import NEW_FILE, Request, json_option, takes_request
from armlet.tools.cli.output import count, duration, print_json, print_line, print_table
from armlet.tools.text import shortened


@click.command(short_help="Show where an inference spends its time.")
@takes_request
@click.option(
    "-I", "--iterations", type=click.IntRange(min=1), metavar="N", default=20, help="Runs to time.  [default: 20]"
)
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Show only the slowest workloads, slowest first.")
@click.option("--trace", type=NEW_FILE, help="Write every run as a trace that ui.perfetto.dev opens.")
@json_option
def profile(request: Request, iterations: int, top: int | None, trace: Path | None, as_json: bool) -> None:
    """Time each workload of MODEL, and set its arithmetic against the measured peak of the cores in use.

    A multiply-add counts as two operations. INPUT is as for `armlet run`.
    """
    from armlet import ops
    from armlet.backends.neon.report import peak_gops

    model = request.load()
    feed = request.feed(model.inputs, partial=True).arrays
    model.run(feed)
    runs = []
    for _ in range(iterations):
        model.reset_state()  # every run takes the same path
        runs.append(model.profile(feed))
    if trace:
        trace.write_text(json.dumps(_trace(runs)))
    threads = model.options.thread_count
    peaks = {"float": peak_gops(integer=False), "integer": peak_gops(integer=True)}
    products = (
        x for graph in model.optimized_graphs() for x in graph.layers if isinstance(x.op, ops.Conv | ops.MatMul)
    )
    on_integers = {layer.name for layer in products if layer.inputs[0].dtype.kind != "f"}
    rows = []
    for events in zip(*runs, strict=True):
        row = asdict(events[0]) | {"seconds": statistics.median(event.seconds for event in events)}
        del row["start"]
        gops = 2e-9 * row["multiply_adds"] / row["seconds"] if row["seconds"] else 0
        peak = threads * peaks["float" if on_integers.isdisjoint(row["layers"]) else "integer"]
        rows.append(row | {"gops": gops, "share_of_peak": gops / peak})
    total = sum(row["seconds"] for row in rows)
    shown = sorted(rows, key=lambda row: -row["seconds"])[:top] if top else rows
    if as_json:
        print_json({"seconds": total, "threads": threads, "peak_gops_per_core": peaks, "workloads": shown})
        return
    print_line(
        f"{duration(total)} in all, from the medians of {iterations} runs. Workloads: {len(rows)}. Threads: {threads}."
    )
    print_line(f"One core's peak: {peaks['float']:.0f} GOP/s in float32, {peaks['integer']:.0f} GOP/s in 8 bits")
    columns = ["workload", "layers", "backend", ">time", ">share", ">mul-adds", ">GOP/s", ">of peak"]
    print_table(columns, [_cells(row, total) for row in shown])


def _cells(row: dict[str, Any], total: float) -> list[str]:
    first, *others = row["layers"] or [""]
    layers = shortened(first, 32) + (f" +{len(others)}" if others else "")
    work = [count(row["multiply_adds"]), f"{row['gops']:.1f}", f"{row['share_of_peak']:.0%}"]
    time = [duration(row["seconds"]), f"{row['seconds'] / (total or 1):.1%}"]
    return [row["name"], layers, row["backend"], *time, *(work if row["multiply_adds"] else ["", "", ""])]


def _trace(runs: list[list[Event]]) -> dict[str, Any]:
    """Chrome's trace-event format, in which a complete event has the phase X and times are microseconds."""
    events = [event for run in runs for event in run]
    origin = min((event.start for event in events), default=0)
    return {
        "traceEvents": [
            {
                "name": event.name,
                "cat": event.backend,
                "ph": "X",
                "pid": 1,
                "tid": 1,
                "ts": (event.start - origin) * 1e6,
                "dur": event.seconds * 1e6,
                "args": {"layers": event.layers, "multiply_adds": event.multiply_adds},
            }
            for event in events
        ]
    }
