"""Follows the configuration file, and keeps its last good content through a bad edit."""

from __future__ import annotations

import asyncio
import logging

from agent.concurrency import in_thread
from agent.config import Config
from agent.settings import Settings
from modules.verdict import Verdict, failed, ready
from probes.document import DocumentError, file_stamp

log = logging.getLogger(__name__)

_SETTLE = 0.2
# Sockets, directories and log handlers are set up once.
_READ_AT_START = (*Config.__struct_fields__[: Config.__struct_fields__.index("vendors")], "monitors")


class ConfigFile:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.verdict: Verdict = ready("written", "the configuration is in use")
        self._first = settings.config
        self._stamps: object = None  # an edit may have come since it was read

    async def refresh(self) -> bool:
        """Whether the settings have changed."""
        stamps = list(map(file_stamp, self.settings.config_files))
        # After a bad edit the file to mend may be one that the last good configuration does not name.
        if stamps == self._stamps and self.verdict.done:
            return False
        self._stamps = stamps
        try:
            before, fresh = self.settings, await in_thread(self.settings.reread)
        except DocumentError as error:
            verdict = failed("bad-config", str(error), "Correct it. The last good configuration is in use.")
            if verdict != self.verdict:
                log.error("the last good configuration stays in use: %s", verdict.message)
            self.verdict = verdict
            return False
        config = fresh.config
        if config != before.config:
            # While an editor saves it, the file is empty or gone, which reads as the defaults.
            await asyncio.sleep(_SETTLE)
            if stamps != list(map(file_stamp, before.config_files)):
                return False
        keys = dict(zip(Config.__struct_fields__, Config.__struct_encode_fields__, strict=True))
        late = [keys[name] for name in _READ_AT_START if getattr(config, name) != getattr(self._first, name)]
        self.verdict = (
            ready("restart-needed", f"a restart applies {', '.join(late)}")
            if late
            else ready("written", "the configuration is in use")
        )
        if config != before.config:
            self.settings = fresh
            log.info("the configuration has changed%s", f"; {self.verdict.message}" if late else "")
        return config != before.config
