"""`armlet info`, `armlet compile` and `armlet cache`: what this machine has, and code compiled for it or another."""

import platform
from pathlib import Path
from typing import Any

import click

import armlet
from armlet.host.cpus import usable_cpus
from armlet.tools.cli.options import NEW_FILE, Request, json_option, takes_request, target_option
from armlet.tools.cli.output import print_facts, print_json, print_line, print_table, size


def describe_machine() -> dict[str, Any]:
    from importlib.metadata import version
    from importlib.util import find_spec

    from armlet.backends.neon.detection import chosen_target, host
    from armlet.backends.neon.targets import TARGETS
    from armlet.tools.peers import PEERS, installed_peers

    target = chosen_target(armlet.Options())
    wanted = frozenset().union(*(each.needs for each in TARGETS.values()))
    versions = {name: version(name) for name in ("numpy", "numba") if find_spec(name)}
    versions |= {name: version(PEERS[name].distribution) for name in installed_peers()}
    return {
        "cpu": host().cpu,
        "system": f"{platform.system()} {platform.machine()}",
        "features": sorted(host().features),
        "features_used": sorted(host().features & (wanted | {"asimd"})),
        "target": target.name,
        "instructions": target.description,
        "cpus": usable_cpus(),
        "versions": {"armlet": armlet.__version__, "python": platform.python_version(), **versions},
    }


def _describe_cache() -> dict[str, Any]:
    from armlet.host.cache import bound, directory, usage

    entries, nbytes = usage()
    return {"directory": directory(), "entries": entries, "bytes": nbytes, "limit_bytes": bound()}


def _cache_line(facts: dict[str, Any]) -> str:
    return f"{facts['directory']}: {facts['entries']} entries, {size(facts['bytes'])} of {size(facts['limit_bytes'])}"


@click.command(short_help="Show the CPU, target, threads and cache.")
@click.option("--targets", "lists_targets", is_flag=True, help="List every target, with its cores and boards.")
@json_option
def info(lists_targets: bool, as_json: bool) -> None:
    """Show what armlet detected on this machine."""
    from armlet.backend.registry import backend_names
    from armlet.backends.neon.detection import host
    from armlet.backends.neon.targets import ALIASES, TARGETS

    facts: dict[str, Any] = describe_machine() | {"backends": backend_names(), "cache": _describe_cache()}
    facts["targets"] = {
        name: {
            "instructions": target.description,
            "runs_here": host().runs(target),
            "aliases": [alias for alias in ALIASES if ALIASES[alias].target == name],
        }
        for name, target in TARGETS.items()
    }
    if as_json:
        print_json(facts)
    elif lists_targets:
        rows = [
            (name, each["instructions"], "yes" if each["runs_here"] else "no", " ".join(each["aliases"]))
            for name, each in facts["targets"].items()
        ]
        print_table(["target", "instructions", "runs here", "cores and boards"], rows)
    else:
        print_facts(
            {
                "cpu": f"{facts['cpu']} ({facts['system']})",
                "features": " ".join(facts["features_used"]),
                "target": f"{facts['target']} ({facts['instructions']})",
                "threads": facts["cpus"],
                "backends": ", ".join(facts["backends"]),
                "cache": _cache_line(facts["cache"]),
                "versions": ", ".join(f"{name} {number}" for name, number in facts["versions"].items()),
            }
        )


@click.command("compile", short_help="Compile a model for a board into a .armlet file.")
@takes_request
@target_option
@click.option("-o", "--output", type=NEW_FILE, help="The file to write.  [default: MODEL's name, as .armlet]")
@json_option
def compile_model(request: Request, target: str | None, output: Path | None, as_json: bool) -> None:
    """Optimise, pack and compile MODEL, so that loading it on the target compiles nothing.

    Fix open inputs with --shape. Where shapes depend on data, give INPUT as for `armlet run`, and the file gets the
    plans that it needs.

    \b
        armlet compile model.tflite --target raspberry-pi-5 -o model.armlet
    """
    from armlet.backends.neon.detection import chosen_target

    chosen = chosen_target(armlet.Options(target=target))
    output = output or Path(request.path.name).with_suffix(".armlet")
    inputs = request.sized_inputs()
    examples = [request.feed(inputs, partial=True).arrays] if request.inputs else []
    armlet.compile(
        request.path,
        output,
        target=target,
        precision=request.precision,
        shapes=request.chosen_shapes(),
        examples=examples,
        backends=request.backends,
        signature=request.signature,
    )
    left_open = [] if examples else [info.name for info in inputs if info.is_open]
    if as_json:
        print_json({"path": output, "bytes": output.stat().st_size, "target": chosen.name, "open_inputs": left_open})
        return
    print_line(f"Wrote {output}, {size(output.stat().st_size)}, for {chosen.name} ({chosen.description}).")
    if left_open:
        print_line(f"The sizes of {left_open} are open, so the first call will compile. --shape fixes them.")


@click.command(short_help="Show or clear the compile cache.")
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@json_option
def cache(action: str, as_json: bool) -> None:
    """Show the compile cache, or clear it. ARMLET_CACHE_DIR moves it."""
    from armlet.host.cache import clear

    if action == "clear":
        clear()
    facts = _describe_cache()
    if as_json:
        print_json(facts)
    else:
        print_line(_cache_line(facts))
