"""An optimised graph in Graphviz's dot language, and as SVG."""

import shutil
import subprocess
import textwrap
from collections.abc import Sequence
from pathlib import Path

from armlet.errors import OptionError
from armlet.graph import Tensor
from armlet.model.model import Model
from armlet.tools.text import printable, shortened

_COLOURS = {"neon": "#cfe8ff", "ref": "#ffe3b3"}
_OTHER_BACKEND_COLOUR = "#d9f2d0"


def _label(*lines: object) -> str:
    """Dot reads backslashes, quotes and HTML entities inside a label."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return 'label="' + "\\n".join(printable(line).translate(escapes) for line in lines if line) + '"'


def to_dot(model: Model) -> str:
    """A box for each layer of the latest call, coloured by its backend. Constants are left out."""
    lines = ['node [shape=box, style="filled,rounded", fontname=sans, fontsize=11]', "edge [fontname=sans, fontsize=9]"]
    source: dict[Tensor, int] = {}
    ports: dict[str, int] = {}  # by these names, a segment reads what earlier ones left

    def add(attributes: str, inputs: Sequence[Tensor] = ()) -> int:
        node = len(lines)
        lines.append(f"n{node} [{attributes}]")
        lines.extend(f"n{source[x]} -> n{node} [{_label(f' {x.info}')}]" for x in inputs if x in source)
        return node

    def port(name: str, inputs: Sequence[Tensor] = ()) -> int:
        ports[name] = add(_label(shortened(name.lstrip("\0"))) + ", shape=ellipse", inputs)
        return ports[name]

    for graph, plan in zip(model.optimized_graphs(), model.plans, strict=True):
        source |= {tensor: ports.get(name) or port(name) for name, tensor in graph.inputs.items()}
        for layer, place in zip(graph.layers, plan.planned.placement, strict=True):
            label = _label(
                f"{layer.op.kind} on {place.backend}", shortened(layer.name), textwrap.shorten(place.fusion, 80)
            )
            colour = _COLOURS.get(place.backend, _OTHER_BACKEND_COLOUR)
            source |= dict.fromkeys(layer.outputs, add(f'{label}, fillcolor="{colour}"', layer.inputs))
        for name, tensor in graph.outputs.items():
            port(name, [tensor])
    return "digraph model {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def draw(model: Model, path: Path) -> None:
    if path.suffix not in (".dot", ".svg"):
        raise OptionError(f"expected a .dot or .svg file to draw into, got {path.name!r}")
    drawing = to_dot(model).encode()
    if path.suffix == ".svg":
        if not shutil.which("dot"):
            raise OptionError("an SVG needs Graphviz's `dot` program: install graphviz, or write a .dot file")
        drawing = subprocess.run(["dot", "-Tsvg"], input=drawing, stdout=subprocess.PIPE, check=True).stdout
    path.write_bytes(drawing)
