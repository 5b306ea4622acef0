import asyncio
import os

import pytest

from modules import command
from probes.root import HostRoot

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
