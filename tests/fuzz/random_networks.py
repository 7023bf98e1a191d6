"""Random small networks must give the same answers optimised on a backend as unoptimised on ref.

    python -m tests.fuzz.random_networks COUNT [FIRST_SEED] [--backend ref] [--show]

A seed decides the network, its number format and its inputs. Quantised networks must give the same bytes.
"""

import argparse
import sys
import traceback

import numpy as np

import armlet
from tests.fuzz.random_networks_generator import Generator

# The allowed error, as a share of the largest value in the output.
TOLERANCES = {"float32": 2e-4, "float16": 2e-2}


def compare(got, want, steps):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), (
        f"got {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    )
    allowed = steps
    if steps is None:
        allowed = TOLERANCES[want.dtype.name] * np.abs(want[np.isfinite(want)]).max(initial=1)
    np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol=0, atol=allowed, equal_nan=True)


def check(seed, backend):
    """Raise an AssertionError if this seed's network gives another answer when it is optimised on `backend`."""
    case = Generator(seed)
    plain = armlet.load(case.net, backends=["ref"], optimize=False)
    optimised = armlet.load(case.net, backends=[backend], threads=1 + seed % 2)
    for feed in case.feeds():
        want, got = plain.run(feed), optimised.run(feed)
        assert list(got) == list(want)
        for name in want:
            try:
                compare(got[name], want[name], case.allowed_steps[name])
            except AssertionError as error:
                raise AssertionError(
                    f"seed {seed} ({case}), output {name} of shape {want[name].shape}: {error}"
                ) from None


def show(seed):
    case = Generator(seed)
    print(f"seed {seed}: {case}")
    for layer in case.net.layers:
        inputs = ", ".join(x.info.name or str(x.info) for x in layer.inputs)
        print(f"  {layer.name} = {layer.op}({inputs}): {layer.outputs[0].info}")
    print("  outputs:", {name: x.info.name for name, x in case.net.outputs.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--backend", default="neon")
    parser.add_argument("--show", action="store_true", help="list each network's layers, and each failure in full")
    args = parser.parse_args()
    failed = []
    for seed in range(args.first_seed, args.first_seed + args.count):
        if args.show:
            show(seed)
        try:
            check(seed, args.backend)
        except Exception as error:
            failed.append(seed)
            message = traceback.format_exc() if args.show else " ".join(str(error).split())[:300]
            print(f"seed {seed}: {type(error).__name__}: {message}", flush=True)
    print(f"{args.count - len(failed)} of {args.count} agree", *failed)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
