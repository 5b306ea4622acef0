"""Plain files stand for the host's cgroups here. The lab has a real runtime and a real stuck read."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from agent.reporting import logs
from modules import command, stuck
from modules.child import Child
from probes import kernel_files
from probes.root import HostRoot
from tests.support.blocking import blocked

UNIFIED = "sys/fs/cgroup/cgroup.procs"
FILE = "/sys/class/infiniband/mlx5_0/ports/1/state"


@pytest.fixture
def pod(host, monkeypatch):
    monkeypatch.setattr(stuck, "_host", None)
    monkeypatch.setattr(kernel_files, "on_stuck", None)
    stuck.allow_moves(HostRoot(str(host.root), live=True))
    return host


def unified(host):
    for name in ("cgroup.controllers", "cgroup.procs", "system.slice/cgroup.procs"):
        host.write(f"/sys/fs/cgroup/{name}")


def moved(host):
    lists = host.root.glob("sys/fs/cgroup/**/cgroup.procs")
    return {str(each.relative_to(host.root)): int(text) for each in lists if (text := each.read_text())}


def stop_child(monkeypatch, *, killable):
    nothing = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    child = Child(["sleep", "600"], dies_with_us=True, **nothing)
    if not killable:
        monkeypatch.setattr(child, "kill", lambda: setattr(child, "_killed_at", 0))
    asyncio.run(child.stop())
    if not killable:
        os.kill(child.pid, signal.SIGKILL)
    return child.pid


def test_only_a_child_that_outlives_its_kill_is_moved(pod, monkeypatch):
    unified(pod)
    stop_child(monkeypatch, killable=True)
    assert moved(pod) == {}
    pid = stop_child(monkeypatch, killable=False)
    assert moved(pod) == {UNIFIED: pid}


def test_a_command_that_is_stuck_within_its_deadline_is_moved_when_the_agent_stops(pod, monkeypatch):
    unified(pod)
    monkeypatch.setattr(command, "_stuck", {})
    monkeypatch.setattr(Child, "kill", lambda child: setattr(child, "_killed_at", 0))

    async def stop_beside_it():
        running = asyncio.create_task(command.run(HostRoot("/", live=True), ["sleep", "600"], 600))
        await asyncio.sleep(0)
        assert not running.done()

    asyncio.run(stop_beside_it())
    (child,) = command._stuck.values()
    os.kill(child.pid, signal.SIGKILL)
    assert moved(pod) == {UNIFIED: child.pid}


def test_under_cgroup_v1_a_child_is_moved_in_every_hierarchy(pod, monkeypatch):
    lists = [f"sys/fs/cgroup/{name}/cgroup.procs" for name in ("freezer", "memory", "systemd")]
    for each in lists:
        pod.write(each)
    pid = stop_child(monkeypatch, killable=False)
    assert moved(pod) == dict.fromkeys(lists, pid)


def test_a_refused_move_is_logged(pod, monkeypatch, capsys):
    logs.configure("json", "warning")
    pod.write("/sys/fs/cgroup/cgroup.controllers")
    (pod.root / UNIFIED).mkdir()
    pid = stop_child(monkeypatch, killable=False)
    assert f"process {pid} is stuck, and keeps this container from ending" in capsys.readouterr().err


@pytest.mark.parametrize("live", [True, False])
def test_the_helper_is_moved_at_its_first_stuck_read_and_never_in_a_snapshot(host, live):
    unified(host)
    script = f"""
from modules import stuck
from probes import kernel_files
from probes.root import HostRoot
host = HostRoot("{host.root}", live={live})
stuck.allow_moves(host)
host.text("/proc/modules")
assert not host.read("/{UNIFIED}")
host.text("{FILE}")
print(kernel_files._helper._process.pid)
"""
    with blocked(host, FILE):
        helper = int(subprocess.check_output([sys.executable, "-c", script]))
    assert moved(host) == ({UNIFIED: helper} if live else {})
