"""Reads that go to a card or take a driver's lock, and so may never return."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar

DEADLINE = 2.0

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class SlowReads:
    """Gives each read a deadline and a thread, and never starts a second while the first is stuck."""

    def __init__(self, *, remember: bool) -> None:
        self._remember = remember
        self._reads: dict[Hashable, Future[Any]] = {}
        self._last: dict[Hashable, Any] = {}
        self._asked: set[Hashable] = set()

    def gather(
        self, reads: Mapping[K, Callable[[], T]], final: Callable[[T], bool], deadline: float | None = None
    ) -> dict[K, T]:
        """The latest answer of each read that has ever given one. One that is `final` is not read again."""
        self._asked.update(reads)
        started = {key: start_thread(read) for key, read in reads.items() if key not in self._reads}
        self._reads.update(started.items())
        wait(started.values(), DEADLINE if deadline is None else deadline)
        for key in reads:
            if self._reads[key].done():
                future = self._reads.pop(key)
                self._last[key] = future.result()
                if self._remember and final(self._last[key]):
                    self._reads[key] = future
        return {key: self._last[key] for key in reads if key in self._last}

    def forget_unasked(self) -> None:
        self._reads = {key: read for key, read in self._reads.items() if key in self._asked}
        self._last = {key: answer for key, answer in self._last.items() if key in self._asked}
        self._asked = set()


def start_thread(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    # Not a pool's thread: the interpreter joins those at exit, stuck or not.
    threading.Thread(target=run, daemon=True).start()
    return future
