"""Spread calls over Dask's worker processes, each of which loads the model once.

pip install "dask[distributed]"
python examples/dask_workers.py model.onnx
"""

import os
import sys
import time

import numpy as np

import armlet


def classify(model: armlet.Model, seed: int) -> tuple[int, int]:
    """One task: the best class for a random input, and the process that found it."""
    (given,) = model.inputs
    shape = [max(extent, 1) for extent in given.shape]
    x = np.random.default_rng(seed).uniform(0, 1, shape).astype(given.dtype)
    scores, *_ = model.run(x).values()
    return int(scores.argmax()), os.getpid()


def main(path: str, tasks: int = 200) -> None:
    from dask.distributed import Client

    # Loading here first fills the cache. The workers then compile nothing, and map the same pages of weights.
    model = armlet.load(path, threads=1)
    start = time.perf_counter()
    expected = [classify(model, seed)[0] for seed in range(tasks)]
    print(f"a plain loop: {time.perf_counter() - start:.2f} s")

    with Client(host="127.0.0.1", threads_per_worker=1, dashboard_address=None) as client:
        shared = client.scatter(model, broadcast=True, hash=False)  # sent once, instead of with every task
        start = time.perf_counter()
        classes, workers = zip(*client.gather([client.submit(classify, shared, x) for x in range(tasks)]), strict=True)
        print(f"{len(set(workers))} workers: {time.perf_counter() - start:.2f} s")
    assert list(classes) == expected


if __name__ == "__main__":
    main(sys.argv[1])
