"""`armlet inspect`."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from armlet.errors import InputError, ModelError, OptionError, UnsupportedError
from armlet.tools.cli.options import NEW_FILE, Request, json_option, takes_request, target_option
from armlet.tools.cli.output import count, print_facts, print_json, print_line, print_table, size
from armlet.tools.text import shortened

if TYPE_CHECKING:
    from armlet import Model, TensorInfo


@click.command(short_help="Show a model's tensors, operators, memory and placement.")
@takes_request
@click.option("--draw", "drawing", type=NEW_FILE, help="Draw the optimised graph as .dot or, with Graphviz, .svg.")
@click.option("--assembly", metavar="LAYER", help='Print the kernels of layers with this in their name, or "all".')
@click.option("--rewrites", is_flag=True, help="List the rewrites that were made, and why others declined.")
@target_option
@json_option
def inspect(
    request: Request, drawing: Path | None, assembly: str | None, rewrites: bool, target: str | None, as_json: bool
) -> None:
    """Show what MODEL takes, gives and costs, and where and how each layer runs.

    If it cannot run, list everything that is unsupported, and exit with code 4. Where shapes are open or depend on
    data, the layers are those of one run, on INPUT as for `armlet run` or on random data.

    \b
        armlet inspect model.tflite --draw graph.svg
        armlet inspect model.tflite --assembly conv_1 --target cortex-a76
    """
    if target and assembly is None:
        raise click.UsageError("--target chooses the instructions for --assembly, which is missing")
    try:
        model = request.load()
        failure = _plan(model, request)
    except UnsupportedError as error:
        if as_json:
            lines = str(error).split("\n")
            print_json({"unsupported": [line.strip() for line in lines[1:] or lines]})
        raise
    if failure and (drawing or rewrites or assembly is not None):
        raise InputError(failure)
    if drawing:
        from armlet.tools.drawing import draw

        draw(model, drawing)
    if assembly is not None:
        _print_assembly(model, assembly, target, as_json)
    elif rewrites and as_json:
        print_json({"rewrites": [entry._asdict() for entry in model.rewrites()]})
    elif rewrites:
        rows = [[str(x.number or ""), x.rule, shortened(x.layer, 30), x.reason] for x in model.rewrites()]
        print_table([">number", "rule", "layer", "declined because"], rows)
    elif as_json:
        print_json(_report(model) | {"note": failure})
    else:
        _print_report(_report(model), failure)


def _plan(model: Model, request: Request) -> str:
    """Run once, so that every segment is planned. If the sizes were only a guess and do not fit, say so."""
    feed = request.feed(model.inputs, partial=True).arrays
    try:
        model.run(feed)
    except (InputError, ModelError) as error:
        if request.inputs or not any(info.is_open for info in model.inputs):
            raise
        return f"The layers need real sizes, from --shape or INPUT. With 1 for each open axis: {error}"
    return ""


def _report(model: Model) -> dict[str, Any]:
    planned = {
        id(place): layer
        for graph, plan in zip(model.optimized_graphs(), model.plans, strict=True)
        for layer, place in zip(graph.layers, plan.planned.placement, strict=True)
    }
    layers = []
    for place in model.placement:
        layer = planned.get(id(place))  # one whose output shape depends on data lies between plans
        inputs, outputs = ([x.info for x in side] for side in ((layer.inputs, layer.outputs) if layer else ((), ())))
        work = layer.op.multiply_adds(inputs, outputs) if layer else 0
        layers.append(asdict(place) | {"outputs": list(map(str, outputs)), "multiply_adds": work})
    return {
        "inputs": list(map(_tensor, model.inputs)),
        "outputs": list(map(_tensor, model.outputs)),
        "operators": dict(Counter(layer.op.kind for layer in model.network().layers).most_common()),
        "multiply_adds": sum(layer["multiply_adds"] for layer in layers),
        "weight_bytes": model.weight_bytes,
        "arena_bytes": model.arena_bytes,
        "layers": layers,
        "unsupported": [],
    }


def _tensor(info: TensorInfo) -> dict[str, Any]:
    shapes = {"shape": info.shape if info.ranked else None, "signature": info.signature}
    return {"name": info.name, "dtype": info.dtype.name, **shapes, "quantization": info.quantization}


def _tensor_cells(side: str, tensor: dict[str, Any]) -> list[str]:
    extents = (
        (accepted or "?") if extent < 0 else f"{extent}{'' if accepted == extent else '*'}"
        for extent, accepted in zip(tensor["shape"] or (), tensor["signature"], strict=False)
    )
    shape = "?" if tensor["shape"] is None else f"[{', '.join(extents)}]"
    quantization = tensor["quantization"]
    steps = ""
    if quantization and quantization.axis is None:
        steps = f"scale {quantization.scale:.6g}, zero point {quantization.zero_point}"
    elif quantization:
        steps = f"along axis {quantization.axis}"
    return [side, tensor["name"], tensor["dtype"], shape, steps]


def _print_report(report: dict[str, Any], failure: str) -> None:
    facts = {"operators": ", ".join(f"{number} {name}" for name, number in report["operators"].items())}
    if not failure:
        backends = Counter(layer["backend"] for layer in report["layers"])
        facts["layers"] = ", ".join(f"{number} on {name}" for name, number in backends.items()) or "none"
        facts["multiply-adds"] = count(report["multiply_adds"])
        facts["memory"] = f"{size(report['weight_bytes'])} of weights, {size(report['arena_bytes'])} for each call"
    print_facts(facts)
    tensors = [_tensor_cells(side, tensor) for side in ("input", "output") for tensor in report[f"{side}s"]]
    print_table(["", "name", "type", "shape", "quantisation"], tensors)
    if any("*" in cells[3] for cells in tensors):
        print_line("* a default, which each call may change")
    if failure:
        print_line()
        print_line(failure)
        return
    rows = []
    for layer in report["layers"]:
        reasons = [f"{backend} declined: {reason}" for backend, reason in layer["declined"].items()]
        work = count(layer["multiply_adds"]) if layer["multiply_adds"] else ""
        outputs = " ".join(layer["outputs"]).replace("quantised ", "")
        notes = "; ".join(filter(None, [*reasons, layer["fusion"]]))
        rows.append([shortened(layer["layer"], 30), layer["operator"], outputs, work, layer["backend"], notes])
    print_table(["layer", "operator", "output", ">mul-adds", "backend", "notes"], rows)


def _print_assembly(model: Model, wanted: str, target: str | None, as_json: bool) -> None:
    from armlet.backends.neon.report import assembly

    kernels = [
        kernel for graph in model.optimized_graphs() for kernel in assembly(graph, target, model.options.precision)
    ]
    chosen = [(title, text) for title, text in kernels if wanted == "all" or wanted in title]
    if not chosen:
        raise OptionError(f"expected part of the name of a layer that has a neon kernel, or 'all', got {wanted!r}")
    if as_json:
        print_json({"kernels": [{"title": title, "assembly": text} for title, text in chosen]})
        return
    for title, text in chosen:
        print_line(f"// {title}")
        click.echo(text)
