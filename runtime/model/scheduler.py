"""The queue behind `Model.submit`."""

from __future__ import annotations

import atexit
import concurrent.futures
import multiprocessing.util
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Any
from weakref import WeakSet

from armlet.errors import ClosedError, LimitError, OptionError
from armlet.execution.plan import Arrays
from armlet.host.forking import repair_after_fork

PRIORITIES = ("high", "medium", "low")

_TURNS = 3  # as in Arm NN, a priority yields once to those below after this many jobs, so that none starves
_LINGER_SECONDS = 1.0
_EXIT_PRIORITY = 100  # before multiprocessing closes its queues and pools, to which callbacks may send results


class Future(concurrent.futures.Future[Arrays]):
    """A `concurrent.futures.Future` that asyncio can also await."""

    def __await__(self) -> Generator[Any, None, Arrays]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


Job = tuple[Future, Callable[[], Arrays]]


class Scheduler:
    """A bounded queue with three priorities. Its threads start on demand and end when idle."""

    def __init__(self, size: int, workers: int) -> None:
        self._size = size
        self._most_workers = workers
        self._closed = False
        self.after_fork()
        repair_after_fork(self)
        _schedulers.add(self)

    def after_fork(self) -> None:
        """Queued jobs are the parent's to run."""
        self._changed = threading.Condition()
        self._queues: dict[str, deque[Job]] = {priority: deque() for priority in PRIORITIES}
        self._turns = dict.fromkeys(PRIORITIES, 0)
        self._workers: set[threading.Thread] = set()
        self._running = 0
        self._flushing = False

    def submit(self, call: Callable[[], Arrays], priority: str, timeout: float | None) -> Future:
        if not isinstance(priority, str) or priority.lower() not in PRIORITIES:
            raise OptionError(f"expected a priority among {', '.join(PRIORITIES)}, got {priority!r}")
        if timeout is not None and not (isinstance(timeout, int | float) and 0 <= timeout <= threading.TIMEOUT_MAX):
            raise OptionError(f"expected a timeout in seconds or None, got {timeout!r}")
        future = Future()
        future.add_done_callback(self._drop_if_cancelled)
        with self._changed:
            # A callback that waited for room would be waiting for its own thread.
            exempt = threading.current_thread() in self._workers
            if not self._changed.wait_for(lambda: exempt or self._closed or self._has_room, timeout):
                raise LimitError(f"the queue is full, with {self._size} calls; load(queue_size=...) lengthens it")
            if self._closed:
                raise ClosedError("the model is closed")
            if len(self._workers) < min(self._most_workers, self._running + self._waiting + 1):
                worker = threading.Thread(target=self._work, name="armlet-queue", daemon=True)
                worker.start()
                self._workers.add(worker)
            self._queues[priority.lower()].append((future, call))
            self._changed.notify_all()
        return future

    def close(self, drain: bool = True) -> None:
        """Refuse new jobs, run or cancel the queued ones, and wait for the workers.

        A callback cannot wait for its own thread, so it runs the queued jobs itself.
        """
        with self._changed:
            self._closed = True
            abandoned = [] if drain else [self._take() for _ in range(self._waiting)]
            workers = set(self._workers)
            self._changed.notify_all()
        for future, _ in abandoned:
            future.cancel()
            future.set_running_or_notify_cancel()
        if threading.current_thread() in workers:
            while self._run_next():
                pass
        else:
            for worker in workers:
                worker.join()

    def flush(self) -> None:
        """Wait for every job and its callbacks. Other threads' new jobs are held back until then, not refused."""
        with self._changed:
            self._flushing = True
            try:
                self._changed.wait_for(lambda: not self._waiting and not self._running)
            finally:
                self._flushing = False
                self._changed.notify_all()

    def _drop_if_cancelled(self, future: concurrent.futures.Future[Arrays]) -> None:
        """Give up the job's place and its inputs now, instead of when its turn would have come."""
        if not future.cancelled():
            return
        with self._changed:
            for queue in self._queues.values():
                if job := next((job for job in queue if job[0] is future), None):
                    queue.remove(job)
                    future.set_running_or_notify_cancel()  # `concurrent.futures.wait` is only told by this
                    self._changed.notify_all()

    @property
    def _has_room(self) -> bool:
        return self._waiting < self._size and not self._flushing

    @property
    def _waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    def _take(self) -> Job:
        ready = [priority for priority in PRIORITIES if self._queues[priority]]
        for priority in ready:
            if self._turns[priority] < _TURNS or priority == ready[-1]:
                break
            self._turns[priority] = 0
        self._turns[priority] += 1
        return self._queues[priority].popleft()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed, _LINGER_SECONDS)
                if not self._waiting:
                    self._workers.discard(threading.current_thread())
                    return
            self._run_next()

    def _run_next(self) -> bool:
        with self._changed:
            if not self._waiting:
                return False
            job = [self._take()]  # handed over, so that no frame here keeps the model alive
            self._running += 1
            self._changed.notify_all()
        try:
            _run(job)
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()
        return True


def _run(job: list[Job]) -> None:
    future, call = job.pop()
    if not future.set_running_or_notify_cancel():
        return
    try:
        result = call()
    except BaseException as error:
        future.set_exception(error)
        del future  # the error's traceback holds this frame
    else:
        del call
        future.set_result(result)


_schedulers: WeakSet[Scheduler] = WeakSet()


@atexit.register
def _close_all() -> None:
    """No worker may be in native code while the interpreter frees its memory. After Ctrl-C, queued jobs are dropped."""
    for scheduler in list(_schedulers):
        scheduler.close(drain=not hasattr(sys, "last_value"))


def _flush_all() -> None:
    """A child of multiprocessing ends without `atexit`. This runs while its other threads may still submit calls."""
    failed = sys.exception() is not None and not isinstance(sys.exception(), SystemExit)
    for scheduler in list(_schedulers):
        if failed:
            scheduler.close(drain=False)
        else:
            scheduler.flush()


def _at_child_exit(action: Callable[[], None]) -> None:
    multiprocessing.util.Finalize(None, action, exitpriority=_EXIT_PRIORITY)


_at_child_exit(_flush_all)
multiprocessing.util.register_after_fork(_flush_all, _at_child_exit)  # a child starts with no finalisers
