"""The agent's memory on disk."""

from __future__ import annotations

from pathlib import Path

import msgspec

from agent.local.files import write_atomically
from agent.memory import FORMAT_VERSION, Memory
from agent.stored import read_stored, set_aside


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
            self.set_aside = set_aside(self.path, error)
            return Memory()

    def save(self, memory: Memory) -> None:
        if memory != self._stored:
            encoded = msgspec.json.format(msgspec.json.encode(memory, order="deterministic"))
            write_atomically(self.path, encoded + b"\n", durable=True)
            self._stored = memory

    def _read(self) -> Memory:
        self._stored = read_stored(self.path, Memory, FORMAT_VERSION)
        return self._stored
