"""The daemon and the commands report the same of a host, and neither reports an unsaved change as done."""

import errno
import json
import os
import shutil
import signal
from contextlib import suppress

import pytest
from msgspec.structs import replace

from agent.configuration.settings import resolve
from agent.daemon import once
from agent.daemon.directories import Directories
from agent.decide.intents import with_hold
from agent.local.store import Store
from agent.persistence.memory import Hold, Memory
from modules.verdict import failed
from tests.support.agent import accelnode, report
from tests.support.waiting import becomes, eventually

GPU = "0000:0f:00.0"


def settings_of(host, directory, config=""):
    (directory / "config.yaml").write_text(config)
    options = {"host_root": host.root, "state_dir": directory, "config": directory / "config.yaml"}
    return resolve({name: str(path) for name, path in options.items()})


def test_reports_ask_the_agent_first_and_say_where_their_answer_is_from(host, agent):
    host.add_nic()
    host.add_gpu(GPU)
    agent.start(config=f"vendors: {{nvidia: {{exclude: ['{GPU}']}}}}")
    # No --config, as on the host of an agent that runs in a pod.
    bare = "--host-root", host.root, "--run-dir", agent.run_dir
    assert [report(name, *bare)["source"] for name in ("status", "doctor", "topo", "top")] == ["agent"] * 4
    assert report("probe", *bare)["devices"][1]["excluded"]
    labels = accelnode("labels", "-o", "json", *bare)
    assert (json.loads(labels.stdout), labels.stderr) == (
        agent.status()["labels"],
        "From the running agent.\n",
    )

    (other := agent.directory / "other.yaml").write_text("labels: {graceSeconds: 1}")
    asked = accelnode("labels", *bare, "--config", other)
    assert "accelnode.io/nvidia.count=1" in asked.stdout
    assert asked.stderr == "Read from the host: the agent runs with another --config.\n"

    from_agent = report("doctor", *agent.common)
    other.write_text("vendors: [")
    assert accelnode("doctor", *bare, "--config", other).returncode == 2
    good = agent.config.read_text()
    agent.config.write_text("vendors: [")
    agent.process.send_signal(signal.SIGHUP)
    becomes(lambda: agent.status()["outputs"]["config"]["reason"], "bad-config")
    assert report("doctor", *agent.common) == from_agent
    agent.stop()
    agent.config.write_text(good)
    assert report("doctor", *agent.common) == from_agent | {"source": "host"}


def test_without_an_agent_a_command_still_knows_that_the_runtime_was_rolled_back(host, tmp_path):
    host.add_gpu()
    config, verdict = (
        "containerToolkit: {enabled: true}",
        failed("runtime-rolled-back", "it broke", "Fix it."),
    )
    daemons = host.decide(config, toolkit=verdict)
    Store(tmp_path).save(daemons.memory)
    state = once.scan_once(settings_of(host, tmp_path, config)).state
    assert state.components["nvidia.container-toolkit"] == verdict
    assert "runtime-rolled-back" in [finding.code for finding in state.findings]


@pytest.mark.parametrize("held", [False, True])
def test_a_command_runs_no_vendors_tool_on_a_held_card(host, tmp_path, monkeypatch, held):
    host.add_spu(node="spu0")
    settings, asked = settings_of(host, tmp_path), []
    host.write(next(each for each in settings.profiles if each.name == "moffett").driver.firmware.program)
    Store(tmp_path).save(with_hold(Memory(), "moffett", Hold("flashing") if held else None))

    async def check_firmware(_, vendor):
        asked.append(vendor.name)
        return {}

    monkeypatch.setattr(once, "check_firmware", check_firmware)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    once.scan_once(replace(settings, host=replace(settings.host, live=True)))
    assert asked == ([] if held else ["moffett"])


def test_a_state_file_that_cannot_be_used_does_not_pass_for_an_empty_one(host, tmp_path, caplog):
    (tmp_path / "state.json").write_text("{")
    assert once.remembered(settings_of(host, tmp_path)) == Memory()
    assert "holds and earlier faults are unknown" in caplog.text


def test_one_agent_owns_a_state_directory_and_puts_back_what_is_deleted(host, agent):
    host.add_gpu()
    agent.start()
    elsewhere = (
        "--host-root",
        host.root,
        "--state-dir",
        agent.state_dir,
        "--run-dir",
        agent.directory / "other",
    )
    refused = accelnode("hold", *elsewhere)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert f"another agent (process {agent.process.pid}) holds {agent.state_dir}" in refused.stderr

    stored = json.loads((agent.state_dir / "state.json").read_text())["cards"]
    for directory in (agent.run_dir, agent.state_dir):
        shutil.rmtree(directory.rename(agent.directory / "deleted"))
    files = "run/control.sock", "run/ready/nvidia", "state/state.json", "state/state.lock"
    eventually(lambda: all((agent.directory / name).exists() for name in files))
    assert json.loads((agent.state_dir / "state.json").read_text())["cards"] == stored
    assert accelnode("hold", *agent.common).returncode == 0
    assert [hold["vendor"] for hold in agent.status()["holds"]] == ["all"]


def test_no_command_reports_what_the_agent_could_not_store(host, agent):
    draft = agent.state_dir / ".state.json.tmp"

    def is_blocked():
        with suppress(FileExistsError):  # the agent is in the middle of a write
            draft.mkdir()
        return draft.is_dir()

    host.add_gpu(GPU)
    host.write("/dev/kmsg", f"4,0,1,-;NVRM: Xid (PCI:{GPU[:-2]}): 79, GPU has fallen off the bus.")
    agent.start()
    becomes(lambda: agent.reason("nvidia.health"), "device-fault")
    becomes(is_blocked, True)
    for command in (["clear-fault", GPU], ["hold"]):
        done = accelnode(*command, *agent.common)
        assert (done.returncode, done.stdout) == (1, "")
        assert "it is in force, but a restart would forget it: cannot write" in done.stderr
    draft.rmdir()
    becomes(lambda: list(Store(agent.state_dir).peek().holds), ["all"])


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_directories_without_room_do_not_keep_the_agent_from_starting(tmp_path, monkeypatch, number):
    def no_room(*_):
        raise OSError(number, os.strerror(number))

    directories = Directories(tmp_path / "state", tmp_path / "run")
    monkeypatch.setattr(os, "open", no_room)
    directories.take()
    with directories.serving({}):
        assert (directories.trouble.reason, directories.trouble.state) == ("no-control-socket", "failed")


def test_an_unusable_state_file_that_cannot_be_set_aside_is_not_overwritten(tmp_path, monkeypatch):
    def read_only(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    store = Store(tmp_path)
    store.path.write_text("precious")
    with monkeypatch.context() as patch:
        patch.setattr("agent.local.store.set_aside", read_only)
        assert store.load() == Memory()
        with pytest.raises(OSError, match="Read-only"):
            store.save(Memory())
    store.save(Memory())
    assert [path.read_text() for path in tmp_path.glob("*.bad")] == ["precious"]


def test_sighup_reads_the_configuration_again_whatever_its_stamp(host, agent):
    host.add_gpu()
    agent.start(config="vendors: {nvidia: {replicas: 2}}")

    def replicas():
        return agent.status()["labels"]["nvidia.com/gpu.replicas"]

    assert replicas() == "2"
    # Twice, since the agent's first check of the file may find the first edit without SIGHUP.
    for wanted in "34":
        stamp = agent.config.stat()
        with agent.config.open("r+") as file:
            file.write(f"vendors: {{nvidia: {{replicas: {wanted}}}}}")
        os.utime(agent.config, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        agent.process.send_signal(signal.SIGHUP)
        becomes(replicas, wanted)


def test_a_snapshot_is_private(host, tmp_path):
    host.add_gpu()
    assert accelnode("snapshot", tmp_path / "host.tar", "--host-root", host.root).returncode == 0
    assert (tmp_path / "host.tar").stat().st_mode & 0o777 == 0o600
