"""The agent's memory on disk."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import msgspec

from agent.local.files import write_atomically
from agent.persistence.memory import FORMAT_VERSION, Memory
from agent.persistence.versioned import read_stored, set_aside
from probes.text_files import file_stamp
from probes.unknown import Unreadable


class Store:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "state.json"
        self.set_aside: str | None = None  # what was wrong with the file, and where it went
        self._stored: Memory | None = None
        self._stamp: object = None
        self._unusable: ValueError | None = None  # why the file is unusable, until it has been set aside

    @property
    def is_intact(self) -> bool:
        """Whether the file is still the one that this store last read or wrote."""
        return file_stamp(self.path) == self._stamp

    def recall(self) -> Memory | Unreadable:
        """Reads the memory without setting a bad file aside, for commands that change nothing."""
        try:
            return self._read()
        except (FileNotFoundError, NotADirectoryError):
            return Memory()
        except (OSError, ValueError) as error:
            return Unreadable(f"{self.path} cannot be used ({getattr(error, 'strerror', error)})")

    def peek(self) -> Memory:
        memory = self.recall()
        return memory if isinstance(memory, Memory) else Memory()

    def load(self) -> Memory:
        try:
            return self._read()
        except FileNotFoundError:
            return Memory()
        except ValueError as error:
            self._unusable = error
            with suppress(OSError):  # on a read-only disk; `save` tries again, and reports it
                self._set_aside()
            return Memory()

    def save(self, memory: Memory) -> None:
        self._set_aside()
        if memory != self._stored or not self.is_intact:
            encoded = msgspec.json.format(msgspec.json.encode(memory, order="deterministic"))
            write_atomically(self.path, encoded + b"\n", durable=True)
            self._stored, self._stamp = memory, file_stamp(self.path)

    def _set_aside(self) -> None:
        if self._unusable and self.path.exists():
            self.set_aside = set_aside(self.path, self._unusable)
        self._unusable = None

    def _read(self) -> Memory:
        self._stamp = file_stamp(self.path)
        self._stored = read_stored(self.path, Memory, FORMAT_VERSION)
        return self._stored
