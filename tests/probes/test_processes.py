"""The scan for a device's users, on real children that hold a pseudo-terminal in place of a card."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from probes.nodes import DeviceNode
from probes.processes import find_users
from probes.root import HostRoot
from tests.support.waiting import eventually

END_MAIN_THREAD = """
threading.Thread(target=sys.stdin.read).start()
print(flush=True)
ctypes.CDLL(None).pthread_exit(None)
"""


class Machine:
    """A host root whose /proc holds only the test's children."""

    def __init__(self, directory):
        self.proc = directory / "proc"
        self.proc.mkdir()
        self.host = HostRoot(str(directory), live=True)
        self.other_end, self.descriptor = os.openpty()
        number = os.fstat(self.descriptor).st_rdev
        self.node = DeviceNode("/dev/card0", True, True, number=(os.major(number), os.minor(number)))
        self.children = []

    def start(self, script="", *, holding=True):
        script = f"import ctypes, sys, threading\n{script}\nprint(flush=True); sys.stdin.read()"
        child = subprocess.Popen(
            [sys.executable, "-Sc", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self.descriptor] * holding,
        )
        self.children.append(child)
        child.stdout.readline()
        return child

    def show(self, child):
        """Copies the child's /proc entry into the host root. A symlink could not lead out of the root."""
        real = Path(f"/proc/{child.pid}")
        for source in (real, *real.glob("task/*")):
            (copy := self.proc / source.relative_to("/proc")).joinpath("fd").mkdir(parents=True)
            for name in ("stat", "status"):
                (copy / name).write_bytes((source / name).read_bytes())
            for descriptor in source.glob("fd/*"):
                (copy / "fd" / descriptor.name).symlink_to(descriptor.readlink())
        return self.proc / str(child.pid)

    def users(self):
        return {process.pid: process for process in find_users(self.host, [self.node])}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "PROCFS_PATH", psutil.PROCFS_PATH)
    made = Machine(tmp_path)
    yield made
    for child in made.children:
        child.communicate()
    os.close(made.descriptor)
    os.close(made.other_end)


def is_zombie(child):
    return b") Z " in Path(f"/proc/{child.pid}/stat").read_bytes()


def test_only_the_processes_under_the_host_root_count(machine):
    holder, idle, _elsewhere = machine.start(), machine.start(holding=False), machine.start()
    machine.show(holder), machine.show(idle)
    assert [(pid, each.parent) for pid, each in machine.users().items()] == [(holder.pid, os.getpid())]


def test_a_root_without_processes_has_no_users(machine):
    assert machine.users() == {}
    machine.proc.rmdir()
    assert machine.users() == {}


def test_a_name_that_is_not_utf_8_can_be_printed(machine):
    machine.show(child := machine.start(r"ctypes.CDLL(None).prctl(15, b'a) b\xff')"))
    assert str(machine.users()[child.pid]).encode().startswith(b"a) b")


def test_a_zombie_holds_a_device_only_while_one_of_its_threads_lives(machine):
    threaded, ended = machine.start(END_MAIN_THREAD), machine.start("print(flush=True); sys.exit()")
    eventually(lambda: is_zombie(threaded) and is_zombie(ended))
    machine.show(threaded), machine.show(ended)
    assert list(machine.users()) == [threaded.pid]


@pytest.mark.parametrize("gone", ["stat", "status", "fd"])
def test_a_process_that_ends_during_the_scan_is_passed_over(machine, gone):
    ending, staying = machine.start(), machine.start()
    machine.show(staying)
    (machine.show(ending) / gone).rename(machine.proc / "gone")
    assert list(machine.users()) == [staying.pid]


def test_a_mapping_counts_and_no_file_of_a_network_mount_is_touched(machine, monkeypatch):
    entry = machine.show(child := machine.start(holding=False))
    (entry / "fd/9").symlink_to("/mnt/nfs/data")
    lines = "/mnt/nfs/lib.so (deleted)", "/dev/card0 (deleted)"
    (entry / "maps").write_text("".join(f"1000-2000 rw-s 00000000 00:05 7    {path}\n" for path in lines))
    touched, real = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: touched.append(path) or real(path, **options))
    assert list(machine.users()) == [child.pid]
    assert [path for path in touched if os.path.realpath(path).startswith("/mnt/")] == []
