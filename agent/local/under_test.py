"""How a running `accelnode check` tells the agent which cards to keep from pods.

The list counts only while the check holds its lock. So the cards are offered again when a check is killed,
and an agent that starts in the middle of a check knows of it.
"""

from __future__ import annotations

import fcntl
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from agent.local.files import write_atomically
from agent.local.locks import AgentRunningError, FileLock

_LOCK, _CARDS = "check.lock", "check.cards"
_PATIENCE = 1.0  # the agent takes the lock for a moment, to see whether it is free


class CheckRunningError(OSError):
    pass


@contextmanager
def only_check(run_dir: Path) -> Iterator[Callable[[Iterable[str]], None]]:
    """Holds the lock that allows one check at a time. Yields a setter for the addresses under test."""
    lock, cards = FileLock(run_dir / _LOCK), run_dir / _CARDS
    try:
        lock.take(_PATIENCE)
    except AgentRunningError:
        raise CheckRunningError(f"another check is running: it holds {lock.path}") from None
    try:
        cards.unlink(missing_ok=True)
        yield lambda addresses: write_atomically(cards, "".join(f"{each}\n" for each in addresses).encode())
    finally:
        cards.unlink(missing_ok=True)
        lock.release()


def cards_under_test(run_dir: Path) -> frozenset[str]:
    try:
        cards = frozenset((run_dir / _CARDS).read_text(errors="replace").split())
    except OSError:
        return frozenset()
    return cards if is_check_running(run_dir) else frozenset()


def is_check_running(run_dir: Path) -> bool:
    try:
        with (run_dir / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
