import lzma

import pytest
import zstandard
from msgspec.structs import replace

from agent.state import Holding, KubeletFacts
from tests.support import paired
from tests.support.agent import accelnode, report
from tests.support.allocation import install_library
from tests.support.captures import snapshot_of
from tests.support.host import FakeHost, uuid_of
from tests.support.paired import GPU, NIC, PORT, SWITCH, TO_GPU, TO_NIC, UPDATES, acs, link, put, sysfs

NEWER = b"\x7fELF\0license=MIT\0srcversion=AB\0version=580.82.07\0"
PORT_STATE = sysfs(NIC, "infiniband/mlx5_0/ports/1/state")


@pytest.fixture
def healthy(host):
    return paired.build(host)


def diagnose(host, **situation):
    diagnosis = host.decide(**situation).state.diagnosis
    return [f"{f.severity} {f.code} {f.subject}" for f in diagnosis.findings], diagnosis.paths[0].verdict


def stub(host):
    host.unload("nvidia_peermem")
    host.install("nvidia_peermem", needs=("nvidia",))


def no_api(host):
    host.unload("nvidia_peermem")
    host.peer_api(False)


def unregistered(host):
    host.remove("/sys/kernel/mm/memory_peers/nv_mem")
    host.write("/sys/kernel/mm/memory_peers/other/version")


def unsigned(host):
    host.unload("nvidia_peermem")
    host.write("/sys/kernel/security/lockdown", "none [integrity] confidentiality")
    put(host, f"{UPDATES}/nvidia-peermem.ko.zst", NEWER)


def blacklisted(host):
    host.unload("nvidia_peermem")
    host.write("/etc/modprobe.d/a.conf", "blacklist nvidia_peermem")


def new_library(host):
    install_library(host, "/usr/lib64", "libnvidia-ml.so.580.82.07", "libnvidia-ml.so.1")


def switches(host, uptime=9999, process="bash"):
    host.function("0000:c4:00.0", "10de:22a3", "068000", driver="nvidia-nvswitch")
    host.write("/proc/uptime", f"{uptime}.00 1.00")
    host.write("/proc/1/comm", "systemd")
    host.write("/proc/77/comm", process)


def translating(host):
    host.write("/sys/kernel/iommu_groups/7/type", "DMA-FQ")
    host.link(
        f"/sys/devices/pci0000:00/{PORT}/{SWITCH}/{TO_GPU}/{GPU}/iommu_group", "/sys/kernel/iommu_groups/7"
    )


def slower_slot(host):
    link(host, TO_NIC, "max", 16)
    link(host, NIC, "current", 16)


def unused_port(host):
    path = host.add_nic("0000:04:00.1", 1, above=[PORT, SWITCH, TO_NIC])
    host.write(PORT_STATE, "1: DOWN")
    host.write(f"{path}/infiniband/mlx5_1/ports/1/state", "4: ACTIVE")


def disabled_port(host):
    host.write(PORT_STATE, "1: DOWN")
    host.write(PORT_STATE.replace("state", "phys_state"), "3: Disabled")
    host.add_nic("0000:09:00.0", 1, above=["0000:00:02.0"])


CASES = [
    (lambda host: None, [], "peermem"),
    (lambda host: host.unload("nvidia_peermem"), ["error module-not-loaded nvidia_peermem"], "broken"),
    (lambda host: host.unload("nvidia_peermem", "ib_umad"), ["error module-not-loaded ib_umad"], "broken"),
    (stub, ["error built-without-peer-api nvidia_peermem"], "broken"),
    (no_api, ["error peer-api-missing nvidia_peermem"], "broken"),
    (lambda host: (no_api(host), host.nvidia_version("550.54.15", open_module=True)), [], "dmabuf"),
    (
        lambda host: (stub(host), host.nvidia_version("550.54.15", open_module=True)),
        ["warning built-without-peer-api nvidia_peermem"],
        "dmabuf",
    ),
    (unregistered, ["error peermem-unregistered nvidia_peermem"], "broken"),
    (
        lambda host: host.remove("/sys/kernel/mm"),
        ["warning peermem-marker-missing nvidia_peermem"],
        "peermem",
    ),
    (lambda host: host.install("nv_peer_mem"), ["warning peermem-conflict nvidia"], "peermem"),
    (unsigned, ["error unsigned nvidia_peermem", "info lockdown kernel"], "broken"),
    (blacklisted, ["error blacklisted nvidia_peermem"], "broken"),
    (lambda host: acs(host, TO_NIC, 0x1D), [f"error acs-redirect {TO_NIC}"], "broken"),
    # The root port is above the switch, so it is not on the GPU's path to the NIC.
    (lambda host: acs(host, PORT, 0x1D), [], "peermem"),
    (lambda host: acs(host, TO_GPU, 0x01), [], "peermem"),  # source validation redirects nothing
    (lambda host: acs(host, TO_GPU, 0x1D, size=64), ["info unknown ACS"], "unknown"),
    (translating, ["warning iommu-translating IOMMU"], "peermem"),
    (
        lambda host: link(host, SWITCH, "current", 16),
        [f"warning link-degraded {NIC}", f"warning link-degraded {GPU}"],
        "peermem",
    ),
    (lambda host: link(host, GPU, "current", 32, 8), [f"warning link-degraded {GPU}"], "peermem"),
    (lambda host: link(host, GPU, "current", 5), [], "peermem"),  # an idle GPU slows its link down
    (slower_slot, [], "peermem"),
    (lambda host: host.remove(sysfs(GPU, "driver")), [f"error unbound {GPU}"], "broken"),
    (lambda host: host.remove("/dev/nvidia-uvm"), [f"error nodes-missing {GPU}"], "broken"),
    (lambda host: host.write("/dev/nvidia-uvm", "510:0"), [f"error stale-node {GPU}"], "broken"),
    (new_library, ["error reboot-required nvidia"], "broken"),
    (
        lambda host: put(host, f"{UPDATES}/nvidia.ko.zst", zstandard.compress(NEWER)),
        ["warning reload-pending nvidia"],
        "peermem",
    ),
    (
        lambda host: put(host, f"{UPDATES}/nvidia.ko.zst", lzma.compress(NEWER)),
        ["warning reload-pending nvidia"],
        "peermem",
    ),
    (
        lambda host: put(host, f"{UPDATES}/nvidia.ko.zst", lzma.compress(NEWER)[:40]),
        ["info unknown nvidia"],
        "peermem",
    ),
    (switches, ["error fabric-manager-missing nvidia"], "peermem"),
    (lambda host: switches(host, uptime=20), ["error fabric-starting nvidia"], "peermem"),
    (lambda host: switches(host, process="nv-fabricmanage"), [], "peermem"),
    (lambda host: host.write(PORT_STATE, "1: DOWN"), ["error rdma-port-down mlx5_0/1"], "broken"),
    (unused_port, [], "peermem"),
    (disabled_port, ["info unknown ACS", f"info far-from-nic {GPU}"], "unknown"),
    (lambda host: host.remove(PORT_STATE), [], "unknown"),
    (
        lambda host: host.write("/sys/module/ib_core/parameters/netns_mode", "N"),
        ["warning rdma-namespace-exclusive ib_core"],
        "peermem",
    ),
    (lambda host: host.remove("/proc/modules"), ["info unknown mlx5_core", "info unknown nvidia"], "unknown"),
]


@pytest.mark.parametrize(("damage", "findings", "verdict"), CASES)
def test_each_trouble_gives_exactly_its_own_finding(healthy, damage, findings, verdict):
    damage(healthy)
    assert diagnose(healthy) == (findings, verdict)


def test_a_card_that_has_gone_is_named(healthy):
    healthy.add_gpu("0000:47:00.0", 1)
    healthy.decide()
    healthy.remove("/sys/bus/pci/devices/0000:47:00.0")
    assert diagnose(healthy)[0] == ["error card-missing 0000:47:00.0"]
    healthy.boot("second")
    assert diagnose(healthy)[0] == ["warning card-missing 0000:47:00.0"]
    assert diagnose(healthy, config="vendors: {nvidia: {exclude: 47:00.0}}")[0] == []


def test_a_port_that_is_down_shows_its_physical_state_only_if_it_has_one(healthy):
    def evidence():
        (finding,) = healthy.decide().state.findings
        return finding.evidence

    physical_state = PORT_STATE.replace("/state", "/phys_state")
    healthy.write(PORT_STATE, "1: DOWN")
    healthy.write(physical_state, "2: Polling")
    assert evidence() == f"this port of {NIC} is DOWN (Polling)"
    healthy.remove(physical_state)
    assert evidence() == f"this port of {NIC} is DOWN"


@pytest.mark.parametrize(
    ("registered", "cause"), [((), "the directory hangs"), (("nvidia.com/gpu",), "the kubelet refused")]
)
def test_the_verdict_and_the_state_file_give_the_same_cause_for_a_failed_registration(
    healthy, registered, cause
):
    errors = {"kubelet.sock": "the directory hangs", "nvidia.com/gpu": "the kubelet refused"}
    kubelet = KubeletFacts("kubelet.sock", present=True, registered=frozenset(registered), errors=errors)
    decision = healthy.decide(kubelet=kubelet)
    verdict = decision.state.components["nvidia.device-plugin"]
    assert (verdict.reason, verdict.message) == (
        "not-registered",
        f"nvidia.com/gpu cannot be registered: {cause}",
    )
    assert decision.memory.boot.unregistered["nvidia.com/gpu"] == cause


def test_a_library_mismatch_stops_new_allocations(healthy):
    kubelet = KubeletFacts("kubelet.sock", present=True)
    assert healthy.decide(kubelet=kubelet).state.offers["nvidia"].healthy == 1
    new_library(healthy)
    state = healthy.decide(kubelet=kubelet).state
    assert (state.offers["nvidia"].healthy, state.condition.reason) == (0, "reboot-required")


def test_a_broken_path_reaches_the_label_and_an_unknown_one_does_not(healthy):
    def label():
        return healthy.decide("labels: {graceSeconds: 0}").state.labels["own"]["accelnode.io/gpudirect"]

    acs(healthy, TO_GPU, 0x1D, size=64)
    assert label() == "peermem"
    acs(healthy, TO_GPU, 0x1D)
    assert label() == "none"


SERVING = KubeletFacts("kubelet.sock", present=True, registered=frozenset({"nvidia.com/gpu"}))


@pytest.mark.parametrize(
    ("damage", "kubelet", "answer"),
    [
        (None, SERVING, (True, None)),
        (None, None, (None, None)),
        (sysfs(GPU, "driver"), SERVING, (False, "driver")),
        ("/dev/nvidiactl", SERVING, (False, "device-nodes")),
        (None, KubeletFacts("kubelet.sock"), (False, "kubelet-registration")),
        (None, replace(SERVING, other_sockets=("/d/nvidia-gpu.sock",)), (None, "another-plugin")),
        (None, replace(SERVING, holdings=(Holding("nvidia.com/gpu", (uuid_of(0),)),)), (False, "all-in-use")),
    ],
)
def test_the_step_at_which_a_resource_stops(healthy, damage, kubelet, answer):
    if damage:
        healthy.remove(damage)
    resource = healthy.decide(kubelet=kubelet).state.diagnosis.resources[-1]
    assert (resource.name, resource.allocatable, resource.step) == ("nvidia.com/gpu", *answer)


def test_a_healthy_host_without_rdma_exits_0_and_an_error_exits_1(host):
    host.add_gpu()
    done = accelnode("doctor", "--host-root", host.root)
    assert (done.returncode, "this host has no RDMA NIC" in done.stdout) == (0, True)
    host.remove("/dev/nvidia0")
    assert accelnode("doctor", "--host-root", host.root).returncode == 1


def test_the_dell_has_acs_on_and_on_no_pairs_path(tmp_path):
    found = report("doctor", "--host-root", snapshot_of("lspci-vvv-dell-8xh100.txt", tmp_path))
    assert {(finding["code"], finding["subject"]) for finding in found["findings"]} == {
        ("unknown", subject) for subject in ("mlx5_core", "nvidia")
    }


def test_the_connectx3s_root_port_redirects(tmp_path):
    host = FakeHost(snapshot_of("lspci-hex-acs-connectx3.txt", tmp_path))
    host.add_gpu("0000:05:00.0", above=["0000:00:03.0"])
    assert "warning acs-redirect 0000:00:02.0" in diagnose(host)[0]


def test_64_bytes_of_real_configuration_space_are_unknown(tmp_path):
    root = snapshot_of("sysfs-nec-8ve-connectx4.tar.bz2", tmp_path / "root")
    (tmp_path / "nec.yaml").write_text(
        "name: nec\npci: {vendor: 1bcf, match: {role: accelerator, classes: 0b40}}\npeermem: {builtin: true}"
    )
    found = report("doctor", "--host-root", root, "--vendors-dir", tmp_path)
    assert {path["verdict"] for path in found["gpudirect"]} == {"unknown"}
    assert "ACS" in {finding["subject"] for finding in found["findings"] if finding["code"] == "unknown"}
