"""Atomic writes."""

from __future__ import annotations

import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agent.local.locks import LOCK, AgentRunningError, host_lock  # noqa: F401  released from here

_DRAFT_STEM = 60  # characters of up to four bytes each, in a name of at most 255 bytes


def write_atomically(
    path: Path, data: bytes, *, durable: bool = False, mode: int = 0o644, keep_attributes: bool = False
) -> None:
    """Replaces a file so that readers see the old content or a new one, however many write at once.

    With `durable`, the new content survives a power cut. The umask applies to `mode`. With `keep_attributes`,
    the owner, mode and security label are those of the file that is replaced, which must exist. A symlink at
    `path` is replaced: to write through one, resolve it first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        old = path.stat() if keep_attributes else None
        with _draft_for(path, old.st_mode & 0o600 if old else mode) as (draft, descriptor):
            if old:
                os.fchown(descriptor, old.st_uid, old.st_gid)
                shutil.copystat(path, draft)
            with open(os.dup(descriptor), "wb") as file:  # NFS reports a failed write only on close
                file.write(data)
            if durable:
                os.fsync(descriptor)
            draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    if durable:  # or a power cut could undo the rename, after the step that a journal announced
        _sync_directory(path.parent)


def is_draft(name: str) -> bool:
    return name.startswith(".") and name.endswith(".tmp")


def remove_abandoned_draft(path: Path) -> None:
    """Removes what a killed writer of `path` left behind. The next write does so too."""
    _remove_if_abandoned(_draft_name(path, 0))


def _draft_name(path: Path, number: int) -> Path:
    # NFD skips a name that starts with a dot, and CDI one that does not end in .json or .yaml.
    stem = path.name[:_DRAFT_STEM]
    return path.with_name(f".{stem}.{number}.tmp" if number else f".{stem}.tmp")


@contextmanager
def _draft_for(path: Path, mode: int) -> Iterator[tuple[Path, int]]:
    """A new file beside `path`, under the first name that no living writer has.

    A writer owns a name by locking the file that has it. The kernel drops a killed writer's lock, and the
    next writer takes that name over, so there are never more drafts than there were writers at one time.
    """
    for number in itertools.count():
        draft = _draft_name(path, number)
        _remove_if_abandoned(draft)
        try:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        except FileExistsError:
            continue
        try:
            if _claim(draft, descriptor):  # another writer may just have removed it as abandoned
                try:
                    yield draft, descriptor
                finally:
                    if _has_name(descriptor, draft):
                        draft.unlink(missing_ok=True)
                return
        finally:
            os.close(descriptor)


def _remove_if_abandoned(draft: Path) -> None:
    with suppress(FileNotFoundError, PermissionError):  # there is none, or it is another user's
        if draft.is_symlink():
            return
        descriptor = os.open(draft, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if _claim(draft, descriptor):
                draft.unlink()
        finally:
            os.close(descriptor)


def _claim(draft: Path, descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a file system without locks, such as Lustre by default, still serves one writer
    return _has_name(descriptor, draft)


def _has_name(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False


def _sync_directory(path: Path) -> None:
    with suppress(OSError):  # not every file system can sync a directory
        descriptor = os.open(path, os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_if_changed(path: Path, data: bytes, *, durable: bool = False, mode: int = 0o644) -> None:
    """Writes the file only if its content differs, because watchers reread it on every write."""
    with suppress(OSError):  # missing, or removed by another writer just now
        if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
            return
    write_atomically(path, data, durable=durable, mode=mode)
