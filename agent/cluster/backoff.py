"""When each kind of request may next go to the API server.

A task, such as one watch or one kind of write, backs off by its own failures, so that a refused Event does
not delay a label. A `Retry-After` pauses them all, except for urgent requests.
"""

from __future__ import annotations

import asyncio
import math
import random
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from agent.cluster.errors import ApiError, DisruptionBudgetError, PausedError
from agent.concurrency.tasks import backoff

LONGEST_BACKOFF = 30.0
_SPREAD = 1.25  # nodes that were given the same Retry-After must not return together
_FORGET_AFTER = 600.0  # drops a task that is never retried, such as evicting a pod that has gone


class _Failures(Struct, frozen=True):
    count: int
    retry_at: float
    message: str
    status: int | None


class Backoff:
    """Shared by the event loop and the threads that send requests."""

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self._clock = clock
        self._sleep = sleep
        self._lock = threading.Lock()
        self._tasks: dict[str, _Failures] = {}
        self._pause = (-math.inf, "")  # until when, and the server's message

    def note_retry_after(self, error: ApiError) -> None:
        if error.retry_after and not isinstance(error, DisruptionBudgetError):
            until = self._clock() + error.retry_after * random.uniform(1, _SPREAD)
            with self._lock:
                self._pause = max(self._pause, (until, str(error)))

    def paused(self) -> PausedError | None:
        until, cause = self._pause
        left = until - self._clock()
        return PausedError(f"the API server has asked for a pause: {cause}", 429, left) if left > 0 else None

    def failed(self, task: str, error: ApiError, longest: float = LONGEST_BACKOFF) -> int:
        """Records a failure, and returns how many requests of the task have failed in a row."""
        with self._lock:
            now = self._clock()
            self._tasks = {name: f for name, f in self._tasks.items() if now < f.retry_at + _FORGET_AFTER}
            count = self._tasks[task].count if task in self._tasks else 0
            count += not isinstance(error, PausedError)
            retry_at = now + max(backoff(count, longest), error.retry_after)
            self._tasks[task] = _Failures(count, retry_at, str(error), error.status)
            return count

    def reset(self, task: str) -> None:
        with self._lock:
            self._tasks.pop(task, None)

    def delay(self, task: str) -> float:
        """Seconds until the task may send a request."""
        failures = self._tasks.get(task)
        return max(max(self._pause[0], failures.retry_at if failures else -math.inf) - self._clock(), 0.0)

    async def wait(self, task: str) -> None:
        while seconds := self.delay(task):  # a pause may have begun meanwhile
            await self._sleep(seconds)

    @contextmanager
    def attempt(self, task: str, longest: float = LONGEST_BACKOFF) -> Iterator[None]:
        """Records the outcome of the block's request, or during a back-off raises the last error again.

        This suits callers that poll at their own pace.
        """
        if (failures := self._tasks.get(task)) and self._clock() < failures.retry_at:
            raise ApiError(failures.message, failures.status)
        try:
            yield
        except ApiError as error:
            if error.status not in (404, 409):  # the object has gone or changed, and the caller reads it anew
                self.failed(task, error, longest)
            raise
        self.reset(task)
