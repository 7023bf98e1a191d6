"""Which kernels' generated code differs between two commits: `python -m armlet.tools.kernel_diff OLD NEW MODEL...`."""

import difflib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from armlet.tools.text import printable

# It runs in either commit, so it uses only what all of them have.
_DUMP = """
import json, sys
import numpy as np
import armlet
from armlet.backends.neon.report import assembly

listings = {}
for argument in sys.argv[2:]:
    path, _, sizes = argument.partition(":")
    model = armlet.load(path, "ref", cache=False)
    shapes = [[int(n) for n in size.split("x")] for size in sizes.split(",") if size]
    shapes += [[abs(n) for n in x.shape] for x in model.inputs[len(shapes):]]
    model = model.with_shapes({x.name: shape for x, shape in zip(model.inputs, shapes)})
    try:
        model.run({x.name: np.zeros(x.shape, x.dtype) for x in model.inputs})
    except armlet.ArmletError as error:
        sys.exit(f"{argument}: {error}")
    for graph in model.optimized_graphs():
        for title, text in assembly(graph, sys.argv[1] or None):
            listings.setdefault(f"{argument}: {title}", []).extend(text.splitlines())
json.dump(listings, sys.stdout)
"""


def listings(commit: str, models: tuple[str, ...], target: str) -> dict[str, list[str]]:
    """The assembly of each kernel that a commit of this repository makes for the models."""
    archive = subprocess.run(["git", "archive", "--end-of-options", commit], capture_output=True)
    if archive.returncode:
        raise click.ClickException(archive.stderr.decode(errors="replace").strip())
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
        package = Path(folder, "runtime").rename(Path(folder, "armlet"))
        Path(folder, "backends").rename(package / "backends")
        # Without site's hooks, an editable install cannot put the checkout in the commit's place.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([folder, *sys.path[1:]])}
        command = [sys.executable, "-S", "-P", "-c", _DUMP, target, *models]
        dump = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
    if dump.returncode:
        raise click.ClickException(f"{commit} cannot compile the models")
    return json.loads(dump.stdout)


@click.command()
@click.argument("old")
@click.argument("new")
@click.argument("models", metavar="MODEL[:1x3x8x8,...]...", nargs=-1, required=True)
@click.option("--target", default="", help="A board, core or instruction set.  [default: this one]")
@click.option("--lines", is_flag=True, help="Print the differences too.")
def main(old: str, new: str, models: tuple[str, ...], target: str, lines: bool) -> None:
    """List the kernels whose assembly differs between the commits OLD and NEW, and exit with 1 if any does."""
    with ThreadPoolExecutor() as both:
        before, after = both.map(lambda commit: listings(commit, models, target), (old, new))
    changed = [title for title in before | after if before.get(title) != after.get(title)]
    for title in changed:
        state = "new" if title not in before else "gone" if title not in after else "changed"
        click.echo(f"{state}: {printable(title)}")
        if lines:
            click.echo("\n".join(difflib.unified_diff(before.get(title, []), after.get(title, []), lineterm="")))
    click.echo(f"{len(changed)} of {len(before | after)} kernels differ")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
