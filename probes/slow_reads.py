"""The parts of a scan. Any of them may never return, so each has a deadline and keeps its last answer."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from msgspec import Struct

from probes.kernel_files import NoAnswerError

# For a thread that makes no progress. Longer than a kernel file's deadline, whose error names the file.
DEADLINE = 3.0
_TICK = 0.05
IDLE_THREADS = 4  # kept for reuse: a scan would otherwise start a dozen, one after another
_thread = threading.local()
_Inbox = SimpleQueue[tuple[Future[Any], Callable[[], Any]]]
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Silence(Struct, frozen=True):
    """A part that has missed its deadline, or could not read a file that it needs."""

    file: str | None  # where it waits, if that is a kernel file
    seconds: float  # so far
    answered: bool  # it has answered before, so its facts are stale and not missing
    failure: str | None = None  # the read's error, if it does not block


class SlowReads:
    """Runs reads with a deadline, and never restarts one that is stuck. Not thread-safe."""

    def __init__(self, *, remember: bool) -> None:
        self._remember = remember
        self._reads: dict[Hashable, Future[Any]] = {}
        self._last: dict[Hashable, Any] = {}
        self._asked: set[Hashable] = set()
        # Since when, at which file, and with which error.
        self._overdue: dict[Hashable, tuple[float, str | None, str | None]] = {}

    def gather(
        self,
        reads: Mapping[K, Callable[[], T]],
        final: Callable[[T], bool] = lambda _: False,
        deadline: float | None = None,
        *,
        skip: Container[K] = (),
    ) -> dict[K, T]:
        """The latest answer of each read that has ever given one.

        A `final` answer is never read again, and reads in `skip` are not run this time. A `deadline` of 0
        starts the reads and leaves their answers to a later call.
        """
        self._asked.update(reads)
        began, deadline = time.monotonic(), DEADLINE if deadline is None else deadline
        self._collect(reads, final, began)  # keeps late answers, but those reads are still run again
        if due := {key: read for key, read in reads.items() if key not in self._reads and key not in skip}:
            self._reads.update(_run_all(due, deadline).items())
            self._collect(due, final, began)
            stuck = (key for key in due if deadline and key in self._reads and not self._reads[key].done())
            self._overdue |= {key: (self._since(key, began), None, None) for key in stuck}
        return {key: self._last[key] for key in reads if key in self._last}

    def _collect(self, keys: Iterable[Hashable], final: Callable[[Any], bool], began: float) -> None:
        for key in [key for key in keys if key in self._reads and self._reads[key].done()]:
            future = self._reads.pop(key)
            try:
                self._last[key] = future.result()
            except NoAnswerError as error:
                self._overdue[key] = self._since(key, began), error.path, error.failure
                continue
            self._overdue.pop(key, None)
            if self._remember and final(self._last[key]):
                self._reads[key] = future

    def _since(self, key: Hashable, otherwise: float) -> float:
        return self._overdue[key][0] if key in self._overdue else otherwise

    def one(self, key: Hashable, read: Callable[[], T], otherwise: T, *, skip: bool = False) -> T:
        return self.gather({key: read}, skip=[key] * skip).get(key, otherwise)

    def has_answer(self, key: Hashable) -> bool:
        """Whether the read's last attempt gave an answer."""
        return key in self._last and key not in self._overdue

    @property
    def silences(self) -> dict[Any, Silence]:
        now = time.monotonic()
        return {
            key: Silence(file, now - since, key in self._last, failure)
            for key, (since, file, failure) in self._overdue.items()
        }

    def forget_unasked(self) -> None:
        asked, self._asked = self._asked, set()
        self._reads = {key: read for key, read in self._reads.items() if key in asked or not read.done()}
        self._last = {key: answer for key, answer in self._last.items() if key in asked}
        self._overdue = {key: wait for key, wait in self._overdue.items() if key in asked}


def _run_all(reads: Mapping[K, Callable[[], T]], deadline: float) -> dict[K, Future[T]]:
    """Runs the reads until all end, or none makes progress for `deadline`.

    So a machine that is only slow misses no deadline. One thread runs the reads in order. While every thread
    is blocked, their number doubles.
    """
    futures: dict[K, Future[T]] = {key: Future() for key in reads}
    queue, clocks = deque(reads), list[int]()
    # A nested read's progress also counts for the reads that wait on it.
    watchers = [*getattr(_thread, "watchers", ()), clocks]

    def work_through_queue() -> None:
        _thread.watchers, clock = watchers, _user_time_clock()
        for each in watchers:
            each.append(clock)
        with suppress(IndexError):
            while True:
                key = queue.popleft()
                _settle(futures[key], reads[key])
        for each in watchers:  # this thread's next job must not count as their progress
            each.remove(clock)
        _thread.watchers = ()

    threads, progress, ran_at = [start_thread(work_through_queue)], (0, 0.0), time.monotonic()
    while deadline and wait(threads, min(_TICK, deadline)).not_done:
        before, progress = progress, (len(queue), sum(map(_cpu_seconds, clocks)))
        if progress != before:
            ran_at = time.monotonic()
        elif queue:
            threads += [start_thread(work_through_queue) for _ in range(min(len(threads), len(queue)))]
        elif time.monotonic() - ran_at >= deadline:
            break
    return futures


def _user_time_clock() -> int:
    """The id of this thread's user-time clock. Kernel time is left out, as a wait there may poll.

    In Linux the two lowest bits of a CPU clock's id choose what it counts, and 1 is user time.
    """
    return time.pthread_getcpuclockid(threading.get_ident()) & ~3 | 1


def _cpu_seconds(clock: int) -> float:
    try:
        return time.clock_gettime(clock)
    except OSError:  # its thread has ended
        return 0.0


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def start_thread(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    try:
        _idle.pop().put((future, work))
    except IndexError:
        inbox: _Inbox = SimpleQueue()
        inbox.put((future, work))
        # Not a ThreadPoolExecutor, whose threads the interpreter joins at exit even if they are stuck.
        threading.Thread(target=_serve, args=[inbox], daemon=True).start()
    return future


def _serve(inbox: _Inbox) -> None:
    while True:
        _settle(*inbox.get())
        if len(_idle) >= IDLE_THREADS:
            return
        _idle.append(inbox)
