"""Several core layers as one neon program, with no pass in between, against ref and between guard pages."""

import contextlib
import faulthandler
import os
import sys
import traceback
from unittest import mock

import numpy as np

from armlet import Options, Quantization, TensorInfo, ops
from armlet.backends.neon.launch import job, pool
from armlet.backends.neon.lowering import chains
from armlet.execution.plan import Plan
from armlet.graph import Graph, Layer, Tensor
from armlet.graph.sizes import Symbols
from armlet.ops.builder import Builder
from armlet.planning.assignment import assign_backends
from tests.backends.cases import Draw
from tests.backends.parity import assert_same, guard_pages, guarded, opened

MOST_THREADS = 8

with mock.patch.object(os, "cpu_count", lambda: MOST_THREADS):
    _POOL = pool.Pool()


class Sketch(Builder):
    """Keeps every layer that it is given, where a tracer would fold some."""

    def __init__(self, seed=0):
        self.draw, self.feeds, self.layers = Draw(np.random.default_rng(seed)), {}, []

    def _append(self, op, inputs, name, like):
        outputs = [Tensor(info) for info in op.output_infos([x.info for x in inputs], like[0] if like else None)]
        self.layers.append(Layer(op, inputs, tuple(outputs), name or op.kind))
        return outputs

    def feed(self, array, quantization=None):
        x = Tensor(TensorInfo(array.shape, array.dtype, quantization))
        self.feeds[x] = array
        return x

    def random(self, *shape, dtype="float32"):
        return self.feed(self.draw.array(shape, dtype), self.draw.quantization(dtype))

    def convolve(self, x, filters, window, **fields):
        """With random weights that keep the values' size."""
        shape = (filters, *window, x.shape[-1] // fields.get("groups", 1))
        spread = np.prod(shape[1:]) ** -0.5
        if not x.quantization:
            return self.layer(ops.Conv(**fields), x, (self.draw.array(shape, "float32") * spread).astype(x.dtype))
        quantization = Quantization(spread / 64, 0 if x.dtype == np.int8 else 121)
        weights = self.constant(self.draw.array(shape, x.dtype), quantization=quantization)
        return self.layer(ops.Conv(**fields), x, weights, like=self.draw.like(x.dtype))

    def plan(self, outputs, symbolic=False, **options):
        inputs, outputs = ({str(i): x for i, x in enumerate(side)} for side in (self.feeds, outputs))
        settings, graph = Options(**options), Graph(inputs, outputs, self.layers)
        with Symbols().active() as symbols:
            planned = assign_backends(opened(graph, symbols) if symbolic else graph, settings)
        self.sizes = [0, *symbols.hints[1:]]
        return Plan(planned, settings)

    def check(self, *outputs, at_end=True, scale=8, **options):
        """Compare the backends, and give neon's program."""
        feeds = {str(i): guarded(array, at_end) for i, array in enumerate(self.feeds.values())}
        wanted = self.plan(outputs, backends=("ref",)).run(feeds)
        with guard_pages(at_end), many_cpus():
            plan = self.plan(outputs, backends=("neon",), **options)
            # Other data first, so that what is left in the working memory cannot pass for the answer.
            for given in ({name: np.zeros_like(x) for name, x in feeds.items()}, feeds):
                into = {name: guarded(np.ones_like(x), at_end) for name, x in wanted.items()}
                got = plan.run(given, into, sizes=self.sizes)
        for name in wanted:
            assert_same(got[name], wanted[name], scale)
        return plan.workloads[0].program


@contextlib.contextmanager
def many_cpus():
    """Real workers for `MOST_THREADS` lanes, however few cores they have to share."""
    with (
        mock.patch("armlet.options.usable_cpus", lambda: MOST_THREADS),
        mock.patch("armlet.options.allowed_cpus", lambda: MOST_THREADS),
        mock.patch.object(pool, "allowed_cpus", lambda: MOST_THREADS),
        mock.patch.object(job, "POOL", _POOL),
        mock.patch.object(job, "CYCLES_PER_CHUNK", 1),
    ):
        yield


@contextlib.contextmanager
def forced_chains(band_rows):
    """Every chain that is possible, though the tensors are too small to gain by it."""
    with (
        mock.patch.object(chains, "_saving", lambda chain, target: len(chain.calls) ** 2),
        mock.patch.object(chains, "_band_rows", lambda calls, target: band_rows),
    ):
        yield


def run_seeds(check):
    """`check(seed, target)` for the command line's COUNT [FIRST_SEED [TARGET]]."""

    def main(count, first="0", target=None):
        failures = 0
        for seed in range(int(first), int(first) + int(count)):
            try:
                check(seed, target)
            except Exception:
                failures += 1
                print(f"seed {seed}", traceback.format_exc(limit=-3, chain=False), flush=True)
        print(f"{failures} failed")
        return failures

    faulthandler.enable()
    sys.exit(main(*sys.argv[1:]))
