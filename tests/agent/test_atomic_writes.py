"""Atomic file writes, which go through a temporary file (the draft) and a rename."""

import errno
import fcntl
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agent.local.files import is_draft, remove_abandoned_draft, write_atomically, write_if_changed

KILLED_WRITER = """
import os, pathlib, sys
from agent.local.files import write_atomically
sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), 9))
write_atomically(pathlib.Path(sys.argv[1]), b"lost")
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "spec.json").write_bytes(b"old")
    return path


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def before_next(monkeypatch, owner, name, action):
    real = getattr(owner, name)

    def interrupted(*arguments):
        monkeypatch.setattr(owner, name, real)
        action(*arguments)
        return real(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize("moment", [(Path, "replace"), (fcntl, "flock")], ids=["written", "just created"])
def test_a_second_writer_does_not_disturb_the_first(file, monkeypatch, moment):
    seen = []

    def second(*_):
        write_atomically(file, b"the second's")
        seen.append(file.read_bytes())

    before_next(monkeypatch, *moment, second)
    write_atomically(file, b"first")
    assert (seen, file.read_bytes(), os.listdir(file.parent)) == ([b"the second's"], b"first", [file.name])


def test_many_writers_never_tear_a_file(file):
    versions = [bytes([number]) * 9000 * number for number in range(1, 5)]

    def write_and_read(data):
        write_atomically(file, data)
        return file.read_bytes() in versions

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, versions * 100))
    assert os.listdir(file.parent) == [file.name]


@pytest.mark.parametrize("next_use", [remove_abandoned_draft, lambda file: write_atomically(file, b"new")])
def test_the_drafts_of_killed_writers_do_not_pile_up(file, next_use):
    for _ in range(2):
        writer = subprocess.run([sys.executable, "-c", KILLED_WRITER, file], check=False)
        assert writer.returncode == -signal.SIGKILL
    (draft,) = set(os.listdir(file.parent)) - {file.name}
    assert (is_draft(draft), file.read_bytes()) == (True, b"old")
    next_use(file)
    assert os.listdir(file.parent) == [file.name]


def test_a_private_file_is_private_as_a_draft_too(file, monkeypatch):
    (left := file.with_name(".spec.json.tmp")).touch(0o644)
    modes = []
    before_next(monkeypatch, Path, "replace", lambda draft, _: modes.append(mode_of(draft)))
    with left.open("rb") as onlooker:
        write_atomically(file, b"secret", mode=0o600)
        assert (modes, mode_of(file), onlooker.read()) == ([0o600], 0o600, b"")


def test_attributes_are_kept_on_request(file):
    file.chmod(0o440)
    write_atomically(file, b"new", keep_attributes=True)
    assert (mode_of(file), file.read_bytes()) == (0o440, b"new")


def test_a_symlink_under_the_drafts_name_is_not_followed(file):
    (other := file.with_name("other")).write_bytes(b"other")
    file.with_name(".spec.json.tmp").symlink_to(other)
    write_atomically(file, b"new")
    assert (file.read_bytes(), other.read_bytes()) == (b"new", b"other")


@pytest.mark.parametrize("name", ["n" * 255, "\N{ROCKET}" * 63], ids=len)
def test_the_longest_names_work(tmp_path, name):
    write_atomically(tmp_path / name, b"new")
    assert os.listdir(tmp_path) == [name]


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_failure_names_the_file_and_leaves_it_as_it_was(file, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(OSError, match=f"No space left on device: '{file}'"):
        write_atomically(file, b"new", durable=True)
    assert (file.read_bytes(), os.listdir(file.parent)) == (b"old", [file.name])


def test_a_file_system_without_locks_is_written_to(file, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    write_atomically(file, b"new")
    assert file.read_bytes() == b"new"


def test_only_a_change_is_written(file, monkeypatch):
    inode = file.stat().st_ino
    write_if_changed(file, b"old")
    assert file.stat().st_ino == inode
    write_if_changed(file, b"new")
    assert file.read_bytes() == b"new"
    before_next(monkeypatch, Path, "read_bytes", Path.unlink)
    write_if_changed(file, b"new")
    assert file.read_bytes() == b"new"
