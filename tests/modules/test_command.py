import asyncio
import os
import signal
import subprocess
import sys

import pytest

from modules import command
from probes.root import HostRoot
from tests.support.waiting import eventually

LIVE = HostRoot("/", live=True)


def test_output_and_status_come_back():
    done = asyncio.run(command.run(LIVE, ["/bin/sh", "-c", "echo $LC_ALL >&2; exit 3"], 30))
    assert (done.status, done.output) == (3, "C")


def test_a_program_past_its_deadline_is_ended():
    done = asyncio.run(command.run(LIVE, ["/bin/sh", "-c", "echo $$; exec sleep 600"], 1))
    assert done.timed_out
    with pytest.raises(ProcessLookupError):
        os.kill(int(done.output), 0)


def test_a_missing_program_is_told_from_a_failing_one():
    assert asyncio.run(command.run(LIVE, ["/no/such"], 30)).status is None


def test_nothing_runs_in_a_snapshot(host):
    with pytest.raises(PermissionError, match="snapshot"):
        asyncio.run(command.run(HostRoot.open(host.root), ["/bin/true"], 30))


def test_another_root_is_entered_by_exec_so_that_its_own_modprobe_runs(host, monkeypatch):
    host.write("/bin/chroot", '#!/bin/sh\necho chroot "$@"')
    (host.root / "bin/chroot").chmod(0o755)
    monkeypatch.setattr(command, "_PATH", str(host.root / "bin"))
    done = asyncio.run(command.run(HostRoot("/host", live=True), ["/sbin/modprobe", "-b"], 30))
    assert done.output == "chroot /host /sbin/modprobe -b"


def test_output_is_made_safe():
    done = asyncio.run(command.run(LIVE, ["printf", r"a\033[2J\377\nb"], 30))
    assert done.output == "a\ufffd1b[2J\ufffdff\nb"


def test_a_program_gets_none_of_our_descriptors(tmp_path):
    with (tmp_path / "lock").open("w") as lock:
        os.set_inheritable(lock.fileno(), True)
        done = asyncio.run(command.run(LIVE, ["/bin/sh", "-c", "readlink /proc/$$/fd/*"], 30))
    assert set(done.output.splitlines()) == {"/dev/null", "/memfd:output (deleted)"}


def start_caller(tmp_path, dies_with_us, before=""):
    """A process that runs `cat` on a FIFO. Also returns that FIFO, once `cat` has opened it."""
    os.mkfifo(fifo := tmp_path / "fifo")
    script = (
        f"import asyncio, os, signal; from modules.command import *; {before}\n"
        f"asyncio.run(run(HostRoot('/', True), ['cat', '{fifo}'], 600, dies_with_us={dies_with_us}))"
    )
    caller = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    writer = fifo.open("wb", buffering=0)
    eventually(lambda: len(os.listdir(f"/proc/{caller.pid}/task")) > 1, interval=0.01)  # it waits for `cat`
    return caller, writer


def is_read(writer):
    try:
        # More than a pipe holds, so it returns only if the reader goes on reading.
        return writer.write(bytes(1 << 20)) == 1 << 20
    except BrokenPipeError:
        return False


@pytest.mark.parametrize("dies_with_us", [True, False])
def test_a_tool_ends_with_a_killed_agent_and_a_modprobe_goes_on(tmp_path, dies_with_us):
    caller, writer = start_caller(tmp_path, dies_with_us)
    with writer:
        caller.kill()
        assert caller.communicate(timeout=20) == (b"", b"")
        assert is_read(writer) != dies_with_us


def test_a_program_that_cannot_be_killed_does_not_hold_up_an_exit(tmp_path):
    # A shell's background job starts with SIGINT ignored.
    before = "os.killpg = lambda *_: None; signal.signal(signal.SIGINT, signal.default_int_handler)"
    caller, writer = start_caller(tmp_path, False, before)
    with writer:
        caller.send_signal(signal.SIGINT)
        assert caller.communicate(timeout=20)[1].endswith(b"KeyboardInterrupt\n")
        assert is_read(writer)
