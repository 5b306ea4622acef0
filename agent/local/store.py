"""The agent's memory on disk."""

from __future__ import annotations

import logging
import time
from pathlib import Path

import msgspec

from agent.local.files import write_atomically
from agent.memory import FORMAT_VERSION, Memory
from probes.document import Section

log = logging.getLogger(__name__)

_MAX_BYTES = 4 << 20


class _Header(Section, frozen=True):
    format_version: int


class Store:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "state.json"
        self.set_aside: str | None = None  # what was wrong with the file, and where it went
        self._stored: Memory | None = None

    def peek(self) -> Memory:
        """For commands that change nothing."""
        try:
            return self._read()
        except (OSError, ValueError):
            return Memory()

    def load(self) -> Memory:
        try:
            return self._read()
        except FileNotFoundError:
            return Memory()
        except ValueError as error:
            aside = self.path.with_name(f"{self.path.name}.{time.strftime('%Y%m%dT%H%M%S')}.bad")
            self.path.replace(aside)
            self.set_aside = f"{self.path} cannot be used ({error}); it is kept as {aside}"
            log.error("%s", self.set_aside)
            return Memory()

    def save(self, memory: Memory) -> None:
        if memory != self._stored:
            encoded = msgspec.json.format(msgspec.json.encode(memory, order="deterministic"))
            write_atomically(self.path, encoded + b"\n", durable=True)
            self._stored = memory

    def _read(self) -> Memory:
        with self.path.open("rb") as file:
            data = file.read(_MAX_BYTES)
        try:
            version = msgspec.json.decode(data, type=_Header).format_version
            if version != FORMAT_VERSION:
                raise ValueError(f"it has format {version}, and this release reads {FORMAT_VERSION}")
            self._stored = msgspec.json.decode(data, type=Memory)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None
        return self._stored
