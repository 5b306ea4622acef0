"""Runs blocking work in threads, and calls back from them into the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from probes.slow_reads import start_thread

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """Like asyncio.to_thread, but work that is stuck in a driver or a socket does not hold up exit."""
    return await asyncio.wrap_future(start_thread(work))


def from_thread(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(callback)
