"""Lists objects, then follows their changes with a watch."""

from __future__ import annotations

import asyncio
import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Struct

from agent.cluster.api import Api, ApiError, Json, pages
from agent.cluster.backoff import LONGEST_BACKOFF
from agent.concurrency.threads import from_thread, in_thread

_PAGE = 100
WATCH_SECONDS = 300
WATCH_SILENCE = 90.0  # the server sends a bookmark about once a minute, if any object of the kind changed
# client-go's reflector treats a watch as failed if it closes within a second without an event.
_SHORT_WATCH = 1.0
# client-go reopens any longer watch at once, so a proxy that cuts watches after two seconds would multiply
# the requests. Here only a watch that lasts this long resets the back-off.
_STEADY_WATCH = 30.0


class _Cursor(Struct):
    version: str | None = None  # to resume from; None if a list must come first


class Watch(Struct, frozen=True):
    """Lists and watches for ever, with callbacks on the event loop.

    A successful list does not prove that a watch would work, so recovery is reported by `on_watching`.
    """

    api: Api
    path: str
    query: Mapping[str, str]
    on_list: Callable[[list[Json]], None]
    on_event: Callable[[str, Json], None]  # ADDED, MODIFIED or DELETED, and the object
    on_error: Callable[[ApiError], float | None]  # may return seconds to wait, if the back-off is too short
    trim: Callable[[Json], Json] = dict  # cuts an object down to what is kept
    quiet: bool = False  # the kind seldom changes, so silence is normal until the watch is due to end
    on_watching: Callable[[], None] = lambda: None  # a watch was accepted, and has stayed open
    longest_if_absent: float = LONGEST_BACKOFF  # the back-off's limit after a 403 or a 404

    @property
    def _task(self) -> str:
        return f"watching {self.path}"

    async def run(self) -> None:
        backoff, cursor = self.api.backoff, _Cursor()
        while True:
            await backoff.wait(self._task)
            try:
                if cursor.version is None:
                    await self._list(cursor)
                else:
                    await self._watch(cursor)
                continue
            except (AttributeError, KeyError, TypeError) as cause:
                error = ApiError(f"the answer is neither a list nor a watch event: {cause!r}")
            except ApiError as cause:
                error = cause
            if error.status != 429:  # after a 429 resume the watch, as a list would add to the server's load
                cursor.version = None
            longest = self.longest_if_absent if error.status in (403, 404) else LONGEST_BACKOFF
            backoff.failed(self._task, error, longest)
            await asyncio.sleep(self.on_error(error) or 0)

    async def _list(self, cursor: _Cursor) -> None:
        def read() -> tuple[list[Json], str]:
            items: list[Json] = []
            for page in pages(self.api, self.path, self.query, _PAGE):
                items += map(self.trim, page["items"] or ())
            return items, str(page["metadata"]["resourceVersion"])

        items, cursor.version = await in_thread(read)
        self.on_list(items)

    async def _watch(self, cursor: _Cursor) -> None:
        """Runs one watch request. Raises ApiError unless it ends as watches do on a healthy server."""
        loop, ended = asyncio.get_running_loop(), threading.Event()
        opened_at, seconds = math.inf, random.randint(WATCH_SECONDS, 2 * WATCH_SECONDS)
        query = {
            **self.query,
            "resourceVersion": str(cursor.version),
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        silence = WATCH_SILENCE + (seconds if self.quiet else 0)

        def unless_ended(callback: Callable[[], None]) -> None:
            if not ended.is_set():
                callback()

        def opened() -> None:
            nonlocal opened_at
            opened_at = time.monotonic()
            loop.call_later(_SHORT_WATCH, unless_ended, self.on_watching)

        def follow() -> None:
            for event in self.api.watch(self.path, query, silence, partial(from_thread, loop, opened)):
                if ended.is_set():
                    return
                kind, item = event["type"], event["object"]
                cursor.version = str(item["metadata"]["resourceVersion"])
                if kind != "BOOKMARK":
                    from_thread(loop, partial(unless_ended, partial(self.on_event, kind, self.trim(item))))

        try:
            await in_thread(follow)
        except ApiError as error:
            # A 410 on a steady watch only means that our version is too old to resume from.
            if error.status != 410 or time.monotonic() - opened_at < _STEADY_WATCH:
                raise
            cursor.version = None
        finally:
            ended.set()
            if (lasted := time.monotonic() - opened_at) >= _STEADY_WATCH:
                self.api.backoff.reset(self._task)
        if lasted < _STEADY_WATCH:
            raise ApiError(f"the watch was closed within {_STEADY_WATCH:g} s")
        if lasted < seconds / 2 or cursor.version is None:  # the server is going away, or the link is dead
            cursor.version = None
            await asyncio.sleep(random.uniform(0, 1))
