"""Follows the configuration file, and keeps its last good content through a bad edit or an empty file."""

from __future__ import annotations

import asyncio
import logging
from functools import partial

from agent.concurrency.threads import in_thread
from agent.configuration.schema import READ_AT_START
from agent.configuration.settings import Settings
from agent.local.files import write_if_changed
from modules.verdict import Verdict, failed, ready
from probes.document import DocumentError
from probes.text_files import file_stamp

log = logging.getLogger(__name__)

_SETTLE = 0.2


class ConfigFile:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._first = settings.config
        # None forces a reread, as the file may have been edited since it was loaded
        self._stamps: object = None
        self._refreshing = asyncio.Lock()
        self.verdict: Verdict = ready("written", "the configuration is in use")
        kept = settings.config_kept and settings.config_path is not None
        self._report(self._emptied() if kept else self._in_use(settings))

    async def refresh(self, *, force: bool = False) -> bool:
        """Rereads changed files, or all with `force`, and returns whether the settings have changed."""
        async with self._refreshing:
            stamps = list(map(file_stamp, self.settings.config_files))
            # After a bad edit always reread: the last good configuration may not name the file to fix.
            if stamps == self._stamps and self.verdict.done and not force:
                return False
            self._stamps = stamps
            return await self._reread()

    async def _reread(self) -> bool:
        try:
            before, fresh = self.settings, await in_thread(self.settings.reread)
        except DocumentError as error:
            self._report(
                failed("bad-config", str(error), "Correct it. The last good configuration is in use.")
            )
            return False
        changed = (fresh.config, fresh.by_node) != (before.config, before.by_node)
        emptied = bool(before.config_text.data) and not fresh.config_text.data
        if changed or emptied:
            await asyncio.sleep(_SETTLE)  # an editor may be halfway through saving it
            if self._stamps != list(map(file_stamp, before.config_files)):
                return False
        await in_thread(partial(self._keep_copy, before.config_text.data if emptied else None))
        if emptied:
            self._report(self._emptied())
            return False
        recovered, self.settings = not self.verdict.done, before if fresh == before else fresh
        self._report(self._in_use(fresh))
        if changed or recovered:
            remark = f"; {self.verdict.message}" if self.verdict.reason == "restart-needed" else ""
            log.info("the configuration %s%s", "has changed" if changed else "is good again", remark)
        return changed

    def _keep_copy(self, data: bytes | None) -> None:
        """Saves the last good text for an agent that starts while the file is empty. None removes it."""
        if (copy := self.settings.config_copy) is None:
            return
        try:
            if data:
                write_if_changed(copy, data, durable=True, mode=0o600)
            elif copy.exists():
                copy.unlink()
        except OSError as error:
            if self.verdict.done:  # once, as an empty file is read again every few seconds
                log.error("cannot update %s for a restart on an empty file: %s", copy, error.strerror)

    def _emptied(self) -> Verdict:
        return failed(
            "bad-config",
            f"{self.settings.config_path} has become empty or is gone",
            "Restore it, or write {} to it for the defaults. The last good configuration is in use.",
        )

    def _in_use(self, settings: Settings) -> Verdict:
        config = settings.config
        late = [
            key for name, key in READ_AT_START.items() if getattr(config, name) != getattr(self._first, name)
        ]
        if late:
            return ready("restart-needed", f"a restart applies {', '.join(late)}")
        if dropped := settings.dropped_paths:
            return ready(
                "host-paths-unused", f"on a snapshot these keys of the file are ignored: {', '.join(dropped)}"
            )
        return ready("written", "the configuration is in use")

    def _report(self, verdict: Verdict) -> None:
        if verdict != self.verdict and not verdict.done:
            log.error("the last good configuration stays in use: %s", verdict.message)
        elif verdict != self.verdict and verdict.reason == "host-paths-unused":
            log.warning("%s", verdict.message)
        self.verdict = verdict
