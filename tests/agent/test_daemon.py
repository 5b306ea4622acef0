"""The running agent on a snapshot."""

import asyncio
import json
import os
import socket
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from agent.daemon.udev import KernelEvents
from agent.local.store import Store
from agent.local.wait_files import WaitFiles, objection
from tests.support.agent import accelnode
from tests.support.waiting import becomes, eventually


@pytest.fixture
def healthy(host):
    host.add_nic()
    host.add_gpu()
    host.load("nvidia_peermem")
    return host


def tree(root):
    return {path: path.lstat().st_mtime_ns for path in root.rglob("*")}


def test_a_host_without_cards_idles_and_keeps_watching(host, agent):
    agent.start()
    assert agent.status()["ready"]
    assert accelnode("wait", "--timeout", 20, *agent.common).returncode == 0
    late = accelnode("wait", "hygon", "--timeout", 0, *agent.common)
    assert (late.returncode, late.stderr) == (1, "hygon is not ready: this host has no hygon card\n")
    host.add_dcu()
    assert accelnode("wait", "hygon", "hygon.peermem", "--timeout", 20, *agent.common).returncode == 0


def test_wait_files_status_and_metrics_follow_the_kernel(healthy, agent):
    agent.start()
    becomes(lambda: accelnode("status", *agent.common).returncode, 0)  # after the first readings
    assert agent.metrics()["accelnode_module_loaded{module=nvidia_peermem,vendor=nvidia}"] == 1

    healthy.unload("nvidia_peermem")
    becomes(lambda: agent.component("nvidia.peermem")["state"], "waiting")
    assert not (agent.run_dir / "ready/nvidia.peermem").exists()
    assert (agent.run_dir / "ready/nvidia").exists()
    assert agent.metrics()["accelnode_component_state{component=peermem,state=waiting,vendor=nvidia}"] == 1
    assert agent.status()["labels"]["accelnode.io/nvidia.peermem.wait"] == "false"
    assert accelnode("status", *agent.common).returncode == 1
    assert agent.get("/healthz")[0] == agent.get("/readyz")[0] == 200


def test_a_wait_file_is_void_after_its_expiry_a_reboot_or_an_unload(healthy, tmp_path):
    state = healthy.decide().state
    WaitFiles(tmp_path).publish(state, now=100.0)
    kernel = state.facts.kernel
    assert objection(tmp_path, "nvidia.peermem", kernel, 101.0) is None
    assert "expired" in objection(tmp_path, "nvidia.peermem", kernel, 221.0)
    assert "earlier boot" in objection(tmp_path, "nvidia.peermem", replace(kernel, boot_id="next"), 101.0)
    assert "unloaded" in objection(tmp_path, "nvidia.peermem", replace(kernel, modules={}), 101.0)


def test_a_snapshot_is_never_written_and_a_stop_cleans_nothing_up(healthy, agent):
    healthy.unload("nvidia_peermem")
    before = tree(healthy.root)
    agent.start(
        config=f"labels: {{featureFile: {agent.directory}/features.d/accelnode, families: {{nfd: on}}}}"
    )
    agent.stop()
    assert tree(healthy.root) == before
    assert (agent.run_dir / "ready/all").exists()
    features = (agent.directory / "features.d/accelnode").read_text().splitlines()
    assert {"accelnode.io/nvidia.wait=false", "feature.node.kubernetes.io/pci-10de.present=true"} <= set(
        features
    )
    assert "nvidia.com/gpu.present=true" not in features


def test_the_network_listener_is_read_only_and_control_is_private(agent):
    agent.start()
    assert [agent.get(path, "POST")[0] for path in ("/status", "/forgive")] == [405, 404]
    assert stat.S_IMODE((agent.run_dir / "control.sock").stat().st_mode) == 0o600


def test_a_second_agent_is_refused(agent):
    agent.start()
    second = accelnode("run", "--listen", "127.0.0.1:0", *agent.common)
    assert (second.returncode, f"process {agent.process.pid}" in second.stderr) == (1, True)
    assert accelnode("status", *agent.common).returncode == 0


@pytest.mark.parametrize(
    "content", ["{not json", '{"formatVersion": 99}', '{"formatVersion": 1, "cards": 5}']
)
def test_unusable_state_is_set_aside_and_reported(agent, content):
    agent.state_dir.mkdir()
    (agent.state_dir / "state.json").write_text(content)
    agent.start()
    assert [path.read_text() for path in agent.state_dir.glob("*.bad")] == [content]
    assert agent.status()["outputs"]["state-file"]["reason"] == "set-aside"


def test_state_of_format_1_opens_whole(tmp_path):
    stored = Path(__file__).with_name("state-1.json").read_text()
    (tmp_path / "state.json").write_text(stored)
    Store(tmp_path / "copy").save(Store(tmp_path).load())
    assert contains(json.loads((tmp_path / "copy/state.json").read_text()), json.loads(stored))


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    return whole == part


def test_an_unwritable_state_file_stops_nothing(healthy, agent):
    (agent.state_dir / ".state.json.tmp").mkdir(parents=True)
    agent.start()
    assert agent.status()["outputs"]["state-file"]["state"] == "failed"
    assert (agent.run_dir / "ready/nvidia").exists()


def test_systemd_hears_ready_and_the_watchdog_and_logs_are_json(healthy, agent, short_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(short_path / "notify"))
        systemd.settimeout(20)
        variables = {"NOTIFY_SOCKET": str(short_path / "notify"), "WATCHDOG_USEC": "400000"}
        agent.start(config="logFormat: json", env=os.environ | variables)
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    entries = map(json.loads, agent.log.splitlines())
    assert any(entry.get("component") == "peermem" and entry["state"] == "ready" for entry in entries)


def test_kernel_events_name_their_devices_and_an_overflow_means_a_rescan_with_a_new_monitor():
    async def scenario(ours, kernel):
        def open_monitor():
            """Like pyudev's monitor, every poll raises once the socket has overflowed."""
            heard = []

            def poll(timeout):
                if "overflow" not in heard:
                    try:
                        heard.append(ours.recv(99).decode())
                    except BlockingIOError:
                        return None
                if "overflow" in heard:
                    raise OSError("Error while polling fd")
                return SimpleNamespace(subsystem=heard[-1], device_path=f"/devices/{heard[-1]}")

            return SimpleNamespace(fileno=ours.fileno, poll=poll)

        wakes = asyncio.Queue()
        events = KernelEvents(lambda: wakes.put_nowait("rescan"), open_monitor, wakes.put_nowait)
        task = asyncio.create_task(events.run())
        told = [await asyncio.wait_for(wakes.get(), 20)]
        for words in ([b"overflow"], [b"net", b"pci"]):
            for word in words:
                kernel.send(word)
            told.append(await asyncio.wait_for(wakes.get(), 20))
        task.cancel()
        return told

    ours, kernel = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with ours, kernel:
        assert asyncio.run(scenario(ours, kernel)) == ["rescan", "rescan", {"/devices/pci"}]


def test_the_sample_host_runs_where_there_is_no_card(agent):
    agent.start("--or-sample")
    eventually(lambda: "Stop with Ctrl-C" in agent.log)
    assert "No supported card was found" in agent.log
    assert f"Metrics: {agent.url}/metrics" in agent.log
    assert agent.status()["labels"]["accelnode.io/gpudirect"] == "peermem"
