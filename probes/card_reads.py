"""One scan's reads of PCI functions, each of which may be stuck behind its own driver."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Hashable, Mapping
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from probes.slow_reads import Silence, SlowReads

T = TypeVar("T")


class _Key(NamedTuple):
    function: str
    part: str
    version: Hashable


class CardReads:
    """Runs the reads of each PCI function, keyed by its name on the bus, and tracks which are stuck."""

    def __init__(self, slow: SlowReads, only: Collection[str] | None = None) -> None:
        """With `only`, just those functions are read, and the others keep their last answers."""
        self.slow = slow
        self.only = only
        self._stuck: set[str] = set()
        self._incomplete: set[str] = set()  # stuck, and with a part that has no answer

    def gather(
        self,
        part: str,
        reads: Mapping[str, Callable[[], T]],
        *,
        final: Callable[[T], bool] = lambda _: False,
        versions: Mapping[str, Hashable] | None = None,
        takes_lock: bool = True,
        current: Container[str] = (),
    ) -> dict[str, T]:
        """The latest answer of each function for this `part`.

        An answer is dropped when its function's version changes. Functions in `current` are read only if
        they have no answer. A part that takes the driver's lock is not tried on a function that is stuck
        already, so a card in reset costs one thread and one deadline.
        """
        keys = {name: _Key(name, part, versions[name] if versions else None) for name in reads}
        unnamed = keys.keys() - self.only if self.only is not None else set()
        skip = {
            key
            for name, key in keys.items()
            if name in unnamed
            or (takes_lock and name in self._stuck)
            or (name in current and self.slow.has_answer(key))
        }
        answers = self.slow.gather({keys[name]: read for name, read in reads.items()}, final, skip=skip)
        silences = self.slow.silences
        self._stuck.update(name for name, key in keys.items() if key in silences)
        self._incomplete.update(name for name in self._stuck & keys.keys() if keys[name] not in answers)
        return {name: answers[key] for name, key in keys.items() if key in answers}

    @property
    def silences(self) -> dict[str, Silence]:
        """By function, the read that has been overdue the longest."""
        found = sorted(self.slow.silences.items(), key=lambda pair: pair[1].seconds)
        return {
            key.function: replace(silence, answered=key.function not in self._incomplete)
            for key, silence in found
            if isinstance(key, _Key)
        }
