"""The process whose start-up is measured: it loads a model, runs it once and prints its peak memory."""

import pickle
import sys

from armlet.tools import peers


def peak_bytes() -> int:
    if sys.platform != "linux":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would count the peak of the process that started this one.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


if __name__ == "__main__":
    engine, request = sys.argv[1:]
    with open(request, "rb") as file:
        path, threads, backends, trusted, precision, feed = pickle.load(file)
    peers.start(engine, path, threads, backends, trusted, precision)(feed)
    print(f"\npeak {peak_bytes()}", flush=True)
