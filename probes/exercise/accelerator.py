"""What a vendor's `<name>_api.py` fills in so that its cards can be tested."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping

from probes.exercise import CheckError, InconclusiveError, UnsupportedError


class Accelerator(ABC):
    """A driver library. Memory is never freed, since the worker ends with its tests.

    Addresses are integers. Every method but `use` is about the card that was last used.
    """

    NO_VERDICT: tuple[int, ...] = ()  # statuses that say nothing of the card, such as a lack of memory
    UNSUPPORTED: tuple[int, ...] = ()

    def __init__(self, path: str) -> None:
        try:
            self.library = ctypes.CDLL(path)
        except OSError as error:
            raise InconclusiveError(str(error)) from None

    def call(self, name: str, *arguments: object) -> None:
        """Calls a library function that returns 0 on success. Any other status raises a CheckError."""
        if not hasattr(self.library, name):
            raise UnsupportedError(f"the library has no {name}")
        if status := getattr(self.library, name)(*arguments):
            kinds = dict.fromkeys(self.NO_VERDICT, InconclusiveError)
            kind = UnsupportedError if status in self.UNSUPPORTED else kinds.get(status, CheckError)
            raise kind(f"{name}: {' '.join(filter(None, (self.describe(status), f'({status})')))}")

    def words(self, status: int, *functions: str) -> str:
        """A status's name and text, from library `functions` that return a string through a pointer."""
        texts = []
        for name in functions:
            if hasattr(self.library, name):
                getattr(self.library, name)(status, ctypes.byref(text := ctypes.c_char_p()))
                texts.append(text.value)
        return b", ".join(filter(None, texts)).decode(errors="replace")

    @abstractmethod
    def describe(self, status: int) -> str:
        """The library's description of a status."""

    @abstractmethod
    def start(self, uuids: Mapping[str, str | None]) -> None:
        """Initialises the library. `uuids` has, by PCI address, the only cards that will be used."""

    @abstractmethod
    def use(self, address: str) -> None:
        """Makes the card's context current, and the first time creates it."""

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def allocate_pinned(self, size: int) -> int:
        """Allocates host memory that the card reaches by DMA."""

    @abstractmethod
    def copy_in(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def copy_out(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def wait(self) -> None:
        """Waits until the card's copies have finished."""

    @abstractmethod
    def export(self, memory: int, size: int) -> tuple[int, int]:
        """Exports a DMA-BUF. Returns its descriptor and the memory's offset, or raises UnsupportedError."""

    @abstractmethod
    def reach(self, peer: str) -> bool:
        """Enables direct copies to `peer`, which must have been used before. False if there is no path."""

    @abstractmethod
    def copy_to_peer(self, peer: str, target: int, source: int, size: int) -> None: ...
