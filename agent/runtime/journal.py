"""Records each edit of a runtime's file before it is made, so that a later process can finish or undo it."""

from __future__ import annotations

import fcntl
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from agent.local.files import remove_abandoned_draft, write_atomically
from agent.persistence.versioned import read_stored, set_aside
from agent.runtime.documents import ConfigFile, Syntax
from agent.runtime.plan import Edit, Plan
from agent.runtime.toml import dotted
from agent.runtime.wanted import RefusedError, Wanted
from modules.verdict import Verdict, waiting
from probes.document import Section
from probes.root import HostRoot

FORMAT_VERSION = 1


class Change(Section, frozen=True):
    runtime: str
    path: str
    syntax: Syntax
    before: str | None  # a digest of the content, like `after`; None: there was no file
    after: str | None
    edits: tuple[Edit, ...]
    main_file: str | None = None


class PendingRestart(Section, frozen=True):
    """A restart whose outcome is not known yet."""

    runtime: str
    wanted: Wanted
    fingerprint: str
    change: Change | None  # what to undo if the restart fails
    restarts: int = 0  # how many have begun; counts from 0 again for the rollback, once `failure` is set
    failure: str | None = None


class Record(Section, frozen=True):
    format_version: int
    changes: tuple[Change, ...] = ()
    trial: PendingRestart | None = None  # the pending restart; `trial` is its key in journal.json
    failures: dict[str, Verdict] = {}  # by fingerprint


def digest(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()[:16]


class Journal:
    def __init__(self, state_dir: Path) -> None:
        # Backups cannot lie beside the file: CRI-O reads every file in its directory, whatever the name.
        self.directory = state_dir / "runtime"
        self.path = self.directory / "journal.json"
        self.record = Record(FORMAT_VERSION)

    def peek(self) -> Journal:
        """Reads the journal without locking it, and ignores a missing or damaged file."""
        with suppress(FileNotFoundError, ValueError):
            self._read()
        return self

    @contextmanager
    def locked(self) -> Iterator[Journal]:
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        self.directory.mkdir(mode=0o700, exist_ok=True)  # a backup may hold a registry's password
        with (self.directory / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = "another accelnode process is configuring the container runtime"
                raise RefusedError(waiting("runtime-busy", message)) from None
            try:
                self._read()
            except FileNotFoundError:
                pass
            except ValueError as error:
                set_aside(self.path, error)
            yield self

    def save(self, **fields: Any) -> None:
        self.record = replace(self.record, **fields)
        write_atomically(
            self.path, msgspec.json.format(msgspec.json.encode(self.record)) + b"\n", durable=True
        )

    def backup(self, change: Change) -> Path:
        return self.directory / f"{os.path.basename(change.path)}.{change.before}"

    def write(
        self, host: HostRoot, runtime: str, plan: Plan, pending: PendingRestart | None = None
    ) -> Change:
        before = plan.before
        digests = digest(before.data), digest(plan.after.data)
        change = Change(runtime, before.path, before.syntax, *digests, plan.edits, plan.main_file)
        if before.data is not None:
            write_atomically(self.backup(change), before.data, durable=True, mode=0o600)
        earlier = self.record
        self.save(
            changes=(*(each for each in earlier.changes if each != change), change),
            trial=pending and replace(pending, change=change),
        )
        try:
            write(host, plan)
        except (OSError, RefusedError):
            self.save(changes=earlier.changes, trial=earlier.trial)
            raise
        return change

    def forget(self, changes: Sequence[Change]) -> None:
        self.save(changes=tuple(each for each in self.record.changes if each not in changes))

    def reversal(self, host: HostRoot, changes: Sequence[Change]) -> tuple[Plan, list[str]]:
        """Plans the undoing of `changes`, which are all to one file and oldest first.

        Also returns the keys that have to stay, because someone else has changed them or relies on them.
        """
        current = file = ConfigFile.read(host, changes[0].path, changes[0].syntax)
        kept: list[str] = []
        for change in reversed(changes):
            if digest(file.data) == change.before:
                continue
            if digest(file.data) == change.after and (original := self._original(change)):
                file = original
                continue
            for edit in reversed(change.edits):
                if _may_revert(file, edit):
                    file = _reverted(file, edit)
                elif not edit.scaffold and file.get(edit.keys) not in (edit.old, None):
                    kept.append(dotted(edit.keys))
        return Plan(current, file), kept

    def _original(self, change: Change) -> ConfigFile | None:
        data = None
        with suppress(FileNotFoundError):
            data = self.backup(change).read_bytes()
        return ConfigFile(change.path, change.syntax, data) if digest(data) == change.before else None

    def _read(self) -> None:
        self.record = read_stored(self.path, Record, FORMAT_VERSION)


def _may_revert(file: ConfigFile, edit: Edit) -> bool:
    if file.get(edit.keys) != edit.new:
        return False
    if edit.scaffold:
        return len(file.table(*edit.keys[:-1])) == 1
    return edit.old is not None or not edit.chosen_by or file.get(edit.chosen_by) != edit.keys[-1]


def _reverted(file: ConfigFile, edit: Edit) -> ConfigFile:
    file = file.put(edit.keys, edit.old)
    for up in range(1, edit.new_tables + 1):
        if file.get(edit.keys[:-up]) == {}:
            file = file.put(edit.keys[:-up], None)
    return file


def write(host: HostRoot, plan: Plan) -> None:
    """Writes the planned file atomically, through symlinks, keeping its owner, mode and security label."""
    if not host.live:
        raise PermissionError(f"{host.directory} is a snapshot, in which nothing is written")
    before, data = plan.before, plan.after.data
    path = host.locate(before.path)
    if data is None or data == before.data:  # CRI-O would read a leftover temporary file, whatever its name
        with suppress(OSError):
            remove_abandoned_draft(path)
    if data == before.data:
        return
    if ConfigFile.read(host, before.path, before.syntax) != before:
        raise RefusedError(waiting("runtime-busy", f"another program is changing {before.path}"))
    if data is None:
        path.unlink()
        return
    try:
        write_atomically(path, data, durable=True, keep_attributes=before.data is not None)
    except OSError as error:
        raise OSError(error.errno, error.strerror, before.path) from None
