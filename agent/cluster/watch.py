"""A list that a watch keeps current."""

from __future__ import annotations

import asyncio
import random
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Struct

from agent.cluster.api import Api, ApiError, Json, pages
from agent.concurrency import from_thread, in_thread

_PAGE = 100
WATCH_SECONDS = 300
WATCH_SILENCE = 90.0  # the server sends a bookmark about once a minute, if any object of the kind changed


class Watch(Struct, frozen=True):
    """The callbacks run on the event loop."""

    api: Api
    path: str
    query: Mapping[str, str]
    on_list: Callable[[list[Json]], None]
    on_event: Callable[[str, Json], None]  # ADDED, MODIFIED or DELETED, and the object
    on_error: Callable[[ApiError], float]  # returns the seconds to wait
    trim: Callable[[Json], Json] = dict  # cuts an object down to what is kept
    quiet: bool = False  # the kind seldom changes, so silence says nothing until the watch is due to end

    async def run(self) -> None:
        loop, stopped = asyncio.get_running_loop(), threading.Event()

        def call(callback: Callable[[], None]) -> None:
            from_thread(loop, lambda: None if stopped.is_set() else callback())

        try:
            while True:
                try:
                    await in_thread(partial(self._list_and_watch, call, stopped))
                except (AttributeError, KeyError, TypeError) as error:
                    await asyncio.sleep(
                        self.on_error(ApiError(f"an answer that is no list or event: {error!r}"))
                    )
                except ApiError as error:
                    if error.status != 410:  # which only says that our version is too old to resume from
                        await asyncio.sleep(self.on_error(error))
                await asyncio.sleep(random.uniform(0, 1))
        finally:
            stopped.set()

    def _list(self) -> tuple[list[Json], str]:
        items: list[Json] = []
        for page in pages(self.api, self.path, self.query, _PAGE):
            items += map(self.trim, page["items"] or ())
        return items, page["metadata"]["resourceVersion"]

    def _list_and_watch(self, call: Callable[[Callable[[], None]], None], stopped: threading.Event) -> None:
        items, version = self._list()
        call(partial(self.on_list, items))
        while not stopped.is_set():
            began, seconds = time.monotonic(), random.randint(WATCH_SECONDS, 2 * WATCH_SECONDS)
            query = {
                "resourceVersion": version,
                "allowWatchBookmarks": "true",
                "timeoutSeconds": str(seconds),
            }
            silence = WATCH_SILENCE + (seconds if self.quiet else 0)
            for event in self.api.watch(self.path, {**self.query, **query}, silence):
                kind, item = event["type"], event["object"]
                if kind == "ERROR":
                    raise ApiError(item.get("message", "the watch failed"), item.get("code"))
                if stopped.is_set():
                    return
                version = item["metadata"]["resourceVersion"]
                if kind != "BOOKMARK":
                    call(partial(self.on_event, kind, self.trim(item)))
            if time.monotonic() - began < seconds / 2:  # the server is going away
                return
