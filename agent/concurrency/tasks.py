"""How the daemon's tasks wait: for an event, for each other, and between attempts."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Coroutine
from typing import Any


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    """Returns when the event is set or the time is up, and clears it."""
    # A timer, because before Python 3.12 wait_for can swallow a cancellation.
    timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        if timer:
            timer.cancel()
    event.clear()


def until_next_tick(period: float) -> float:
    """Seconds until the clock is a multiple of `period`, so that polls of one period share a wake-up."""
    return period - asyncio.get_running_loop().time() % period


async def first_of(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs the jobs until one ends, cancels the rest, and raises what that job raised."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
    finally:
        # Pop them: a failed task left in the list forms a reference cycle with its traceback, which may hold
        # a connection open.
        while tasks:
            tasks.pop().cancel()


def backoff(failures: int, longest: float) -> float:
    """An exponential delay in seconds, jittered so that a fleet does not return to a server all at once."""
    return min(2.0 ** min(failures - 1, 16), longest) * random.uniform(0.5, 1.0)


class Broadcast:
    """Wakes every task that waits for something to change."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Waits until `condition` holds, testing it at each `notify`. False if `seconds` pass first."""
        loop = asyncio.get_running_loop()
        timer = None if seconds is None else loop.call_later(seconds, self.notify)
        try:
            while not condition():
                if timer and loop.time() >= timer.when() - 0.01:
                    return False
                await self._event.wait()
            return True
        finally:
            if timer:
                timer.cancel()
