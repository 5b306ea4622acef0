"""Loading with driver images beside other drivers, with optional modules, and on Talos and NixOS."""

import fcntl

import pytest

from agent.decide.actions import Unload
from modules.command import Completed
from modules.history import note_attempt
from modules.modprobe import Attempt
from tests.support.agent import accelnode
from tests.support.allocation import findings

IMAGE = "vendors: {nvidia: {driverImage: driver}}"
LABEL = "accelnode.io/nvidia.driver-container"


def with_nouveau(host, references=0):
    host.function("0000:0f:00.0", "10de:20b0", "030200", driver="nouveau")
    host.write("/proc/modules", f"nouveau 16384 {references} - Live 0x0")
    return host


@pytest.mark.parametrize("started", [False, True])
def test_an_idle_nouveau_makes_way_for_a_driver_image(host, started):
    with_nouveau(host).write("/run/nvidia/nvidia-driver.pid" if started else "/run/other")
    decision = host.decide(IMAGE)
    assert decision.actions["nvidia"] == [Unload("nvidia", "nouveau")]
    assert decision.state.components["nvidia.driver"].reason == "held-by-nouveau"


def test_a_nouveau_that_is_in_use_is_named_once_and_stays(host):
    decision = with_nouveau(host, references=1).decide(IMAGE)
    assert (decision.actions["nvidia"], decision.state.components["nvidia.driver"].state) == ([], "failed")
    assert [(each.code, each.subject) for each in decision.state.findings] == [("held-by-nouveau", "nvidia")]


@pytest.mark.parametrize(
    "config", ["", "vendors: {nvidia: {driverImage: driver, exclude: ['0000:10:00.0']}}"]
)
def test_nouveau_stays_without_a_driver_image_or_with_an_excluded_card(host, config):
    with_nouveau(host).function("0000:10:00.0", "10de:1eb8", "030000", driver="nouveau")
    assert host.decide(config).actions["nvidia"] == []


def test_nvidias_image_starts_after_ofeds_and_outlasts_its_restart(host):
    def label():
        config = "vendors: {nvidia: {driverImage: driver}, mellanox: {driverImage: ofed}}"
        return host.decide(config).state.labels["own"][LABEL]

    host.function("0000:0f:00.0", "10de:20b0", "030200")
    assert label() == "true"  # a node without a NIC has nothing to wait for
    host.function("0000:0c:00.0", "15b3:1021", "020700")
    assert label() == "false"
    host.write("/run/mellanox/drivers/.driver-ready")
    assert label() == "true"
    host.write("/run/nvidia/nvidia-driver.pid")
    host.remove("/run/mellanox/drivers/.driver-ready")
    assert label() == "true"


def test_ofeds_lock_counts_while_it_is_held_and_a_snapshot_keeps_that(host, tmp_path):
    def reason(root):
        return accelnode("load", "--dry-run", "-o", "json", "--host-root", root).stdout

    host.add_nic(ready=False)
    host.write("/run/mellanox/drivers/.lock")
    with (host.root / "run/mellanox/drivers/.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        accelnode("snapshot", tmp_path / "held.tar", "--host-root", host.root)
    assert host.decide().state.components["mellanox.driver"].reason == "loading"
    assert "installer-at-work" in reason(tmp_path / "held.tar")


def test_cambricons_gdr_module_is_loaded_if_installed_and_before_the_first_pod(host):
    host.add_mlu()
    assert host.decide().state.components["cambricon.driver"].reason == "verified"
    host.install("cambricon_gdrdrv")
    decision = host.decide()
    assert [action.module for action in decision.actions["cambricon"]] == ["cambricon_gdrdrv"]
    assert decision.state.components["cambricon.driver"].reason == "loading"

    attempt = Attempt(decision.actions["cambricon"][0], Completed(1, "Exec format error"), loaded=False)
    host.memory = host.memory.with_boot(modules=note_attempt(host.memory.boot.modules, attempt, 1000.0))
    state = host.decide().state
    assert state.components["cambricon.driver"].reason == "verified"
    assert [(each.subject, each.severity) for each in state.findings] == [("cambricon_gdrdrv", "warning")]


def test_a_blacklisted_optional_module_is_done_without(host):
    host.add_mlu()
    host.install("cambricon_gdrdrv")
    host.write("/etc/modprobe.d/gdr.conf", "blacklist cambricon-gdrdrv")
    decision = host.decide()
    assert (decision.actions["cambricon"], decision.state.drivers.state) == ([], "ready")
    assert decision.state.findings == ()


def test_moffetts_daemon_is_waited_for(host):
    host.function("0000:3a:00.0", "1f36:7030", "120000")
    assert "mx-daemon" in findings(host.decide().state)["loaded-by-others"].remedy


def test_on_talos_nothing_is_loaded_and_the_machines_configuration_is_named(host):
    host.add_gpu(ready=False)
    host.write("/etc/os-release", 'NAME="Talos"\nID=talos')
    decision = host.decide()
    assert decision.actions["nvidia"] == []
    assert "machine.kernel.modules" in findings(decision.state)["not-permitted"].remedy
    host.add_gpu()
    assert host.decide().state.drivers.state == "ready"


@pytest.mark.parametrize(
    ("system", "word"), [("talos", "extension"), ("nixos", "nixos-rebuild"), ("debian", "dkms")]
)
def test_a_driver_that_is_not_installed_gets_its_systems_remedy(host, system, word):
    host.function("0000:0f:00.0", "10de:20b0", "030200")
    host.write("/etc/os-release", f"ID={system}")
    assert word in findings(host.decide().state)["not-installed"].remedy
