"""Load and run damaged models. Each must end in a result or an `ArmletError`.

python -m tests.fuzz.mutate --count 10000 --backends neon,ref --keep failures/
"""

import argparse
import functools
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import armlet
from tests.fuzz import mutations
from tests.fuzz.mutation_seeds import write_seeds

FORMATS = ("tflite", "onnx", "armlet")
LIMITS = armlet.Limits(tensor_bytes=8 << 20, arena_bytes=64 << 20, layers=5000, loop_trips=100)
MEMORY_BYTES = 2 << 30
"""How much address space a worker may add to what it starts with."""


def fuzz(numbers, folder, backends=("ref",), formats=FORMATS, seconds=60):
    """Yield (number, file, outcome, detail) for each case. The number alone decides the file, given the same seeds."""
    seeds = [paths for kind in formats if (paths := write_seeds(kind, folder))]
    worker = None
    try:
        for number in numbers:
            path = _write_case(number, seeds[number % len(seeds)], folder)
            worker = worker or _Worker(backends)
            outcome, detail = worker.attempt(path, seconds)
            if outcome in ("crash", "hang"):
                worker = worker.stop()
            yield number, path, outcome, detail
            path.unlink(missing_ok=True)
    finally:
        if worker:
            worker.stop()


def _write_case(number, seeds, folder):
    chance = random.Random(number)
    seed = chance.choice(seeds)
    data = seed.read_bytes()
    if seed.suffix == ".tflite":
        data = mutations.mutate_bytes(data, chance, _tflite_structure(seed))
    elif chance.random() < (0.3 if seed.suffix == ".onnx" else 0.1):
        data = mutations.mutate_bytes(data, chance, range(min(len(data), chance.choice([64, 1 << 30]))))
    else:
        data = (mutations.mutate_onnx if seed.suffix == ".onnx" else mutations.mutate_armlet)(data, chance)
    path = folder / f"{number}-{seed.name}"
    path.write_bytes(data)
    return path


@functools.cache
def _tflite_structure(seed):
    return mutations.tflite_structure(seed.read_bytes())


class _Worker:
    """A process that takes one file after another, until one kills it."""

    def __init__(self, backends):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, backends), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def attempt(self, path, seconds):
        self._pipe.send(path)
        if not self._pipe.poll(seconds):
            return "hang", f"no answer in {seconds} s"
        try:
            return self._pipe.recv()
        except EOFError:
            self._process.join()
            return "crash", f"exit code {self._process.exitcode}"

    def stop(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe, backends):
    warnings.simplefilter("ignore")
    if sys.platform == "linux":
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE") + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    pipe.send("ready")
    while True:
        pipe.send(attempt(pipe.recv(), backends))


def attempt(path, backends):
    try:
        model = armlet.load(path, backends, threads=1, limits=LIMITS, cache=False)
        feed = {x.name: _ones(x) for x in model.inputs}
        for _ in range(2):  # the second call takes the shortcuts
            model.run(feed)
    except armlet.ArmletError as error:
        if isinstance(error.__cause__, MemoryError):
            return "out of memory", "".join(traceback.format_exception(error.__cause__))
        return "refused", str(error)
    except Exception:
        return "raw exception", traceback.format_exc()
    return "result", ""


def _ones(info):
    shape = [2 if n < 0 else n for n in info.shape]
    try:
        return np.broadcast_to(np.ones((), info.dtype), shape)
    except ValueError:  # no array can have that shape
        return np.ones((), info.dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--backends", default="neon,ref")
    parser.add_argument("--formats", default=",".join(FORMATS))
    parser.add_argument("--seconds", type=float, default=60, help="the time allowed for each file")
    parser.add_argument("--keep", type=Path, help="a folder for the files that fail")
    args = parser.parse_args()
    counts, failures = Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        numbers = range(args.first, args.first + args.count)
        cases = fuzz(numbers, Path(folder), args.backends.split(","), args.formats.split(","), args.seconds)
        for _, path, outcome, detail in cases:
            counts[path.suffix, outcome] += 1
            if outcome not in ("result", "refused"):
                failures += 1
                print(f"{path.name}: {outcome}\n{detail}", flush=True)
                if args.keep:
                    args.keep.mkdir(parents=True, exist_ok=True)
                    (args.keep / path.name).write_bytes(path.read_bytes())
    for (suffix, outcome), count in sorted(counts.items()):
        print(f"{suffix:8}{outcome:15}{count:6}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
