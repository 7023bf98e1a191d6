"""`armlet compare`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from armlet.errors import OptionError
from armlet.tools.cli.options import Request, json_option, takes_request
from armlet.tools.cli.output import print_json, print_line, print_table
from armlet.tools.text import shortened

if TYPE_CHECKING:
    from armlet.tools.comparison import Difference

_REFERENCE_PEERS = ("litert", "onnxruntime")


@click.command(short_help="Find the first layer that differs from ref or a peer.")
@takes_request
@click.option(
    "-B", "--against", metavar="NAME", default="ref", help="A backend, litert or onnxruntime.  [default: ref]"
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1e9),
    metavar="X",
    default=1e-3,
    help="The error allowed in floats, over the largest value.  [default: 0.001]",
)
@json_option
def compare(request: Request, against: str, tolerance: float, as_json: bool) -> None:
    """Compare each layer of MODEL with another backend or an installed peer. The exit code is 1 if one diverges.

    Each layer gets the reference's own inputs, so no error is inherited. Integers must match another backend exactly,
    and a peer within one step. The whole model is then compared with its layers fused. INPUT is as for `armlet run`.
    """
    from armlet.tools import comparison
    from armlet.tools.peers import PEERS, peers_for

    usable = [name for name in peers_for(str(request.path)) if name in _REFERENCE_PEERS]
    if against in PEERS and against not in usable:
        choices = ", ".join(["a backend", *usable])
        raise OptionError(
            f"expected {choices}, got {against!r}, which is not installed or cannot show this file's layers"
        )
    model = request.load()
    feed = request.feed(model.inputs, partial=True).arrays
    model.run(feed)
    result = comparison.compare(
        model.network(),
        feed,
        request.backends,
        against,
        str(request.path),
        request.threads or None,
        tolerance,
        request.precision,
    )
    if as_json:
        print_json(result)
    else:
        columns = ["layer", "operator", ">error", ">allowed", "unit", ""]
        print_table(columns, map(_cells, [*result.layers, *result.outputs]))
        print_line()
        if result.first_divergence is None:
            print_line(f"All {len(result.layers)} layers agree with {against}.")
        else:
            how = ", but only when it is fused with earlier layers" if result.only_when_fused else ""
            print_line(f"The first layer that diverges from {against} is {result.first_divergence!r}{how}.")
    click.get_current_context().exit(int(result.first_divergence is not None))


def _cells(difference: Difference) -> list[str]:
    allowed = "-" if difference.allowed is None else f"{difference.allowed:g}"
    verdict = "DIVERGES" if difference.diverges else ""
    return [
        shortened(difference.name),
        difference.operator,
        f"{difference.error:.3g}",
        allowed,
        difference.unit,
        verdict,
    ]
