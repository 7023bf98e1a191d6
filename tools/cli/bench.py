"""`armlet bench`."""

import statistics
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import armlet
from armlet.errors import ArmletError, OptionError
from armlet.options import Options
from armlet.tools.cli.machine import describe_machine
from armlet.tools.cli.options import (
    NEW_FILE,
    backends_option,
    comma_separated,
    json_option,
    precision_option,
    threads_option,
    trusted_option,
)
from armlet.tools.cli.output import count, duration, print_json, print_line, print_table, size

Row = dict[str, Any]


@click.command(short_help="Time models, operators or libraries beside the installed peers.")
@click.argument("models", metavar="[MODEL[:SHAPE,...]]...", nargs=-1)
@backends_option
@threads_option
@precision_option
@trusted_option
@click.option(
    "-i", "--input", "inputs", metavar="NAME=INPUT", multiple=True, help="For each model that has an input NAME."
)
@click.option(
    "--peers", metavar="NAMES", multiple=True, callback=comma_separated, help="litert, onnxruntime, openvino or none."
)
@click.option(
    "--seconds", type=click.FloatRange(0, 3600), metavar="S", default=0.7, help="Time for each engine.  [default: 0.7]"
)
@click.option("--startup/--no-startup", default=True, help="Measure start-up and memory too.  [default: on]")
@click.option("--operators", is_flag=True, help="Time single operators. Arguments pick them by words in their names.")
@click.option("--libraries", is_flag=True, help="Run unedited PyPI libraries. Arguments pick them by name.")
@click.option(
    "--rounds", type=click.IntRange(min=1), metavar="N", default=3, help="Timed processes for a library.  [default: 3]"
)
@click.option("--chart", type=NEW_FILE, help="Draw the ratios in a .svg, .png or .pdf file.")
@json_option
def bench(
    models: tuple[str, ...],
    backends: tuple[str, ...],
    threads: int,
    precision: str,
    trusted: bool,
    inputs: tuple[str, ...],
    peers: tuple[str, ...],
    seconds: float,
    startup: bool,
    operators: bool,
    libraries: bool,
    rounds: int,
    chart: Path | None,
    as_json: bool,
) -> None:
    """Measure latency, throughput, start-up and memory, and print a report in Markdown, ready to paste.

    Every installed peer that reads the model runs it too, on the same random inputs and number of threads. The ratio
    is the fastest peer's median over armlet's: above 1, armlet is ahead. Each SHAPE sizes an open input, in order.

    \b
        armlet bench mobilenet.tflite ocr.onnx:1x3x48x320 --threads 1
        armlet bench --operators argmax pool3d
        armlet bench --libraries magika piper-tts --chart libraries.svg
    """
    if (operators and libraries) or not (models or operators or libraries):
        raise click.UsageError("expected a MODEL, or --operators, or --libraries")
    if precision != "float32" and (operators or libraries):
        raise click.UsageError("--precision is for models")
    if chart and (chart.suffix not in (".svg", ".png", ".pdf") or not chart.parent.is_dir()):
        raise click.UsageError(f"expected a .svg, .png or .pdf file in a folder that exists, got {str(chart)!r}")
    if chart and not find_spec("matplotlib"):
        raise click.UsageError("--chart needs Matplotlib: pip install matplotlib")
    kind = "operators" if operators else "libraries" if libraries else "models"
    threads = Options(threads=threads or None).thread_count
    report: Row = {"machine": describe_machine(), "threads": threads, "precision": precision}
    if operators:
        report |= _measure_operators(models, backends[0], threads, seconds)
    elif libraries:
        report[kind] = _measure_libraries(models, rounds)
    else:
        with tempfile.TemporaryDirectory() as folder:
            earlier = Path(folder, "cache") if startup else None
            report["models"] = [
                _measure_model(spec, backends, threads, precision, trusted, inputs, peers, seconds, earlier)
                for spec in models
            ]
    ratios = [row["ratio"] for row in report[kind] if row["ratio"]]
    report["geometric_mean"] = statistics.geometric_mean(ratios) if ratios else None
    if as_json:
        print_json(report)
    else:
        _print_report(report, kind, ratios)
    if chart:
        _draw(report, kind, chart)
    if any(row.get("difference") for row in report[kind]):
        raise click.exceptions.Exit(1)


def _draw(report: Row, kind: str, path: Path) -> None:
    from armlet.tools.chart import draw_ratios

    ratios = {f"{row['name']} {row.get('shape', '')}".strip(): row["ratio"] for row in report[kind] if row["ratio"]}
    if not ratios:
        raise OptionError("expected a ratio to draw, but no peer ran beside armlet")
    threads = "" if kind == "libraries" else f", {report['threads']} of {report['machine']['cpus']} CPUs"
    title = f"{report['machine']['cpu']}{threads}: geometric mean {report['geometric_mean']:.1f}x"
    rival = "its own engine" if kind == "libraries" else "the fastest peer"
    draw_ratios(ratios, title, f"armlet's speed over that of {rival}", path)


def _print_report(report: Row, kind: str, ratios: list[float]) -> None:
    threads = report["threads"]
    machine = report["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    print_line(
        f"{machine['cpu']} ({machine['system']}), target {machine['target']}, {threads} of {machine['cpus']} CPUs"
    )
    print_line(versions if report["precision"] == "float32" else f"{versions}; armlet alone is in float16")
    {"operators": _print_operators, "libraries": _print_libraries, "models": _print_models}[kind](report)
    if len(ratios) > 1:
        print_line()
        print_line(f"Ratio on {len(ratios)}: geometric mean {report['geometric_mean']:.2f}, worst {min(ratios):.2f}")


def _measure_model(
    spec: str,
    backends: tuple[str, ...],
    threads: int,
    precision: str,
    trusted: bool,
    inputs: Sequence[str],
    chosen_peers: Sequence[str],
    seconds: float,
    earlier: Path | None,
) -> Row:
    from armlet.tools.benchmarks.models import Job, measure_latency, measure_startup
    from armlet.tools.benchmarks.timing import speedup
    from armlet.tools.feeds import read_feed, with_shapes
    from armlet.tools.peers import installed_peers, peers_for

    if unknown := [name for name in chosen_peers if name not in ("none", *installed_peers())]:
        raise OptionError(f"expected none or an installed peer, one of {installed_peers()}, got {unknown[0]!r}")
    path, _, shapes = (spec, "", "") if Path(spec).exists() or ":" not in spec else spec.rpartition(":")
    click.echo(f"Measuring {Path(path).name!r}", err=True)
    model = armlet.load(path, backends, threads, precision=precision, trusted=trusted)
    infos = with_shapes(model.inputs, shapes.split(",") if shapes else ())
    given = [text for text in inputs if any(text.startswith(f"{info.name}=") for info in infos)]
    job = Job(
        path,
        [read_feed(infos, given, seed=seed, partial=True).arrays for seed in range(2)],
        threads,
        backends,
        trusted,
        precision,
    )
    model.run(job.feeds[0])
    engines = ["armlet", *(name for name in peers_for(path) if not chosen_peers or name in chosen_peers)]
    latency, refusals = measure_latency(job, engines, seconds)
    if "armlet" in refusals:
        raise ArmletError(f"{path!r} failed in a process of its own: {refusals['armlet']}")
    starts = measure_startup(job, list(latency), earlier) if earlier else {}
    return {
        "name": Path(path).name,
        "latency": latency,
        "ratio": speedup(latency),
        "startup": starts,
        "refusals": refusals,
    }


def _print_models(report: Row) -> None:
    latencies, starts = [], []
    for row in report["models"]:
        for engine, latency in row["latency"].items():
            name, ratio = (row["name"], _ratio(row)) if engine == "armlet" else ("", "")
            times = map(duration, (latency.median_seconds, latency.p90_seconds, latency.p99_seconds))
            latencies.append([name, engine, *times, count(latency.calls_per_second), ratio])
            if start := row["startup"].get(engine):
                times = map(duration, (start.cold_seconds, start.second_seconds, start.warm_seconds))
                starts.append([name, engine, *times, size(start.peak_bytes)])
    print_table(["model", "engine", ">median", ">p90", ">p99", ">calls/s", ">ratio"], latencies, markdown=True)
    if starts:
        titles = ["model", "engine", ">cold start", ">after another", ">warm start", ">peak memory"]
        print_table(titles, starts, markdown=True)
        _print_startup_ratios(report["models"])
    if refusals := [(row["name"], *refusal) for row in report["models"] for refusal in row["refusals"].items()]:
        print_table(["model", "refused by", "reason"], refusals, markdown=True)


def _print_startup_ratios(rows: Sequence[Row]) -> None:
    """armlet's figures over those of the first peer, which is the format's own runtime."""
    table = []
    for row in rows:
        ours, *others = row["startup"].values()
        for peer in others[:1]:
            times = [x and x / peer.warm_seconds for x in (ours.cold_seconds, ours.second_seconds, ours.warm_seconds)]
            table.append([row["name"], *times, ours.peak_bytes / peer.peak_bytes])
    if len(table) > 1:
        columns = [list(filter(None, column)) for column in zip(*table, strict=True)][1:]
        table += [["geometric mean", *map(statistics.geometric_mean, columns)], ["worst", *map(max, columns)]]
        cells = [[name, *(f"{x:.2f}" if x else "-" for x in ratios)] for name, *ratios in table]
        print_table(["over the peer's", ">cold", ">after another", ">warm", ">memory"], cells, markdown=True)


def _measure_operators(words: Sequence[str], backend: str, threads: int, seconds: float) -> Row:
    from armlet.tools.benchmarks.cases import CASES, SIZES
    from armlet.tools.benchmarks.operators import measure_operator, memory_bandwidth
    from armlet.tools.benchmarks.timing import speedup

    names = [name for name in CASES if not words or any(word.lower() in name.lower() for word in words)]
    if not names:
        raise OptionError(f"expected words from {', '.join(CASES)}; got {list(words)}")
    rows = []
    for name in names:
        click.echo(f"Measuring {name}", err=True)
        for side in SIZES.values():
            case = CASES[name](side)
            measured = measure_operator(case, backend, threads, seconds)
            rows.append({"name": name, **vars(measured), "ratio": speedup(measured.latency)})
    return {"operators": rows, "bandwidth": memory_bandwidth(seconds)}


def _print_operators(report: Row) -> None:
    engines = ("armlet", "numpy", "onnxruntime")
    rows = []
    for row in report["operators"]:
        medians = {engine: latency.median_seconds for engine, latency in row["latency"].items()}
        rates = [amount / medians["armlet"] / 1e9 for amount in (row["traffic_bytes"], 2 * row["multiply_adds"])]
        times = [duration(medians.get(engine)) for engine in engines]
        rows.append([row["name"], row["shape"], *times, _ratio(row), *(f"{x:.1f}" if x else "" for x in rates)])
    print_table(["operator", "input", *(f">{x}" for x in engines), ">ratio", ">GB/s", ">GOP/s"], rows, markdown=True)
    rows = [[size(x["array_bytes"]), f"{size(x['read'])}/s", f"{size(x['copy'])}/s"] for x in report["bandwidth"]]
    print_table(["one core's bandwidth on", ">read", ">copy"], rows, markdown=True)


def _measure_libraries(names: Sequence[str], rounds: int) -> list[Row]:
    from importlib.metadata import version

    from armlet.tools.benchmarks.libraries import compare_library
    from armlet.tools.benchmarks.programs import PROGRAMS

    installed = [name for name, program in PROGRAMS.items() if find_spec(program.module)]
    if not installed or not set(names) <= set(installed):
        raise OptionError(f"expected installed libraries among {', '.join(PROGRAMS)}; got {list(names) or 'none'}")
    rows = []
    for name in names or installed:
        click.echo(f"Measuring {name}", err=True)
        found = compare_library(name, rounds)
        ratio = found.own.process_seconds / found.armlet.process_seconds
        rows.append({"name": name, "version": version(name), "job": PROGRAMS[name].job, **vars(found), "ratio": ratio})
    return rows


def _print_libraries(report: Row) -> None:
    rows = []
    for row in report["libraries"]:
        own, ours = row["own"], row["armlet"]
        times = map(duration, (row["first_seconds"], ours.process_seconds, own.process_seconds))
        rest = f"{own.work_seconds / ours.work_seconds:.2f}", size(ours.peak_bytes), size(own.peak_bytes)
        name = f"{row['name']} {row['version']}"
        rows.append([name, row["job"], row["difference"] or "same", *times, _ratio(row), *rest])
    times_of = [">first run", ">armlet", ">own engine", ">ratio", ">once started"]
    print_table(["library", "job", "results", *times_of, ">memory", ">own engine's"], rows, markdown=True)


def _ratio(row: Row) -> str:
    return f"{row['ratio']:.2f}" if row["ratio"] else "-"
