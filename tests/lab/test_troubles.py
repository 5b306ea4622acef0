"""Doctor and snapshots on the real kernel: a healthy host, and broken ones with their own findings."""

import json
from contextlib import ExitStack

import pytest

from tests.lab.machine import ALLOCATABLE, becomes, command_in, soon
from tests.support.agent import accelnode, samples

BUS = "python3 /opt/lab/bus.py"
UPDATES = "/lib/modules/$(uname -r)/updates"
LIBRARY = "/usr/lib64/libnvidia-ml.so"
REBIND = "echo 0002:03:00.0 > /sys/bus/pci/drivers"
FIXED_BY_REMEDY = ("rdma-namespace-exclusive", "card-missing")


def use(variant):
    return f"cp /opt/variants/{variant}/*.ko {UPDATES}; depmod"


def doctor(node):
    status, output, errors = node.attempt("accelnode doctor -o json")
    assert not errors
    return status, json.loads(output)


def troubles(report):
    return [(finding["code"], finding["subject"]) for finding in report["findings"]]


def test_a_healthy_host(node):
    status, report = doctor(node)
    assert (status, report["findings"]) == (0, [])
    assert [resource["allocatable"] for resource in report["resources"]] == [True] * 5
    paths = {
        (p["vendor"], p["verdict"], p["distance"]) for p in report["gpudirect"] if p["vendor"] != "moffett"
    }
    assert paths == {
        ("nvidia", "peermem", "PIX"),
        ("cambricon", "peermem", "PIX"),
        ("hygon", "builtin", "PIX"),
    }
    pairs = json.loads(node.sh("accelnode topo -o json"))["pairs"]
    assert {pair["nic"] for pair in pairs if pair["accelerator"].startswith("0002")} == {"0002:04:00.0"}


def test_without_root_acs_is_unknown_and_nothing_is_broken(node):
    report = json.loads(
        node.sh("setpriv --reuid 65534 --regid 65534 --clear-groups accelnode doctor -o json")
    )
    assert troubles(report) == [("unknown", "kernel log"), ("unknown", "ACS")]
    assert {path["verdict"] for path in report["gpudirect"]} == {"unknown"}
    assert {resource["allocatable"] for resource in report["resources"]} == {None}


def slow(*case):
    """No kernel event announces these, so they wait for a rescan."""
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("code", "subject", "status", "damage", "repair"),
    [
        slow("acs-redirect", "0001:02:01.0", 1, f"{BUS} 0001:02:01.0 redirect=1", f"{BUS} 0001:02:01.0"),
        slow("link-degraded", "0002:04:00.0", 0, f"{BUS} 0002:04:00.0 generation=4", f"{BUS} 0002:04:00.0"),
        slow(
            *("rdma-port-down", "mlx5_1/1", 1),
            "echo 0002:04:00.0 > /sys/module/mlx5_ib/parameters/port_down",
            "echo > /sys/module/mlx5_ib/parameters/port_down",
        ),
        slow(
            "rdma-namespace-exclusive",
            "ib_core",
            1,
            "rdma system set netns exclusive",
            "rdma system set netns shared",
        ),
        ("built-without-peer-api", "nvidia_peermem", 1, f"{use('stub')}; rmmod nvidia_peermem", ""),
        slow("peermem-conflict", "nvidia", 0, use("legacy"), ""),
        slow("reload-pending", "nvidia", 0, use("upgraded"), ""),
        slow(
            *("reboot-required", "nvidia", 1),
            f"touch {LIBRARY}.580.82.07; ln -sfr {LIBRARY}.580.82.07 {LIBRARY}.1",
            f"ln -sfr {LIBRARY}.570.133.20 {LIBRARY}.1; rm {LIBRARY}.580.82.07",
        ),
        (
            *("card-missing", "0002:06:00.0", 1),
            "echo 1 > /sys/bus/pci/devices/0002:06:00.0/remove",
            "echo 1 > /sys/class/pci_bus/0002:06/rescan",
        ),
        ("unbound", "0002:03:00.0", 1, f"{REBIND}/nvidia/unbind", f"{REBIND}/nvidia/bind"),
        (
            *("held-by-nouveau", "0002:03:00.0", 1),
            f"{REBIND}/nvidia/unbind; modprobe nouveau",
            f"rmmod nouveau; {REBIND}/nvidia/bind",
        ),
        (
            *("blacklisted", "cambricon_peermem", 1),
            "echo blacklist cambricon_peermem > /etc/modprobe.d/lab.conf; rmmod cambricon_peermem",
            "",
        ),
    ],
    ids=lambda value: "" if " " in str(value) else None,
)
def test_a_broken_host_has_exactly_its_own_finding(node, code, subject, status, damage, repair):
    node.sh(damage)
    try:
        becomes(lambda: troubles(node.status()), [(code, subject)])
        exit_status, report = doctor(node)
        assert (exit_status, troubles(report)) == (status, [(code, subject)])
        assert any(
            name.startswith(f"accelnode_finding{{code={code},") for name in samples(node.get("/metrics"))
        )
        if code in FIXED_BY_REMEDY:
            node.sh(command_in(report["findings"][0]))
            assert troubles(doctor(node)[1]) == []
    finally:
        node.sh(repair or "true")


def test_on_bare_metal_the_remedy_for_acs_turns_it_off(node):
    bare_metal = "sed s/hypervisor// /proc/cpuinfo > /tmp/cpuinfo; mount --bind /tmp/cpuinfo /proc/cpuinfo"
    alone = "accelnode doctor -o json --state-dir $(mktemp -d) --run-dir $(mktemp -d)"
    node.sh(f"{BUS} 0001:02:01.0 redirect=1")
    try:
        report = json.loads(node.attempt(f"unshare --mount sh -c '{bare_metal}; {alone}'")[1])
        assert troubles(doctor(node)[1]) == [("acs-redirect", "0001:02:01.0")]
        node.sh(command_in(next(each for each in report["findings"] if each["code"] == "acs-redirect")))
        assert troubles(doctor(node)[1]) == []
    finally:
        node.sh(f"{BUS} 0001:02:01.0")


def test_a_nic_in_reset_stops_no_other_card_no_command_and_no_restart(node):
    with node.nic_in_reset() as nic, ExitStack() as stack:
        stack.callback(node.attempt, f"{REBIND}/nvidia/bind")
        becomes(lambda: troubles(doctor(node)[1]), [("card-not-answering", nic)])
        node.sh(f"{REBIND}/nvidia/unbind")
        becomes(lambda: node.allocatable()["nvidia.com/gpu"], "1")
        becomes(node.stuck_threads, 1)

        node.sh("systemctl stop accelnode")
        assert node.sh("systemctl show --value -p Result accelnode") == "success"
        devices = json.loads(node.sh("accelnode probe -o json | cat"))["devices"]
        assert [each["address"] for each in devices if each["old"]] == [nic]
        node.sh(f"systemctl start accelnode; {REBIND}/nvidia/bind")
        killed = node.agent_pid()
        node.sh(f"kill -9 {killed}")
        soon(lambda: node.agent_pid() not in ("0", killed) and node.status())
        becomes(lambda: node.allocatable(), ALLOCATABLE)
        assert node.status()["labels"]["accelnode.io/mellanox.wait"] == "false"
    soon(node.is_healthy)
    becomes(node.stuck_threads, 0)


def test_all_in_use_and_a_stopped_agent_are_told_apart(node):
    def step():
        return next(each["step"] for each in doctor(node)[1]["resources"] if each["name"] == "nvidia.com/gpu")

    node.start_pod("both", {"nvidia.com/gpu": 2})
    assert step() == "all-in-use"
    node.sh("systemctl stop accelnode")
    assert step() == "kubelet-registration"


@pytest.mark.slow
def test_every_report_gives_the_same_answer_on_a_snapshot(node, monkeypatch):
    node.start_pod("holder", {"hygon.com/dcu": 2})
    node.sh(f"{BUS} 0001:02:01.0 redirect=1; {use('stale')}; {use('upgraded')}; rmmod nvidia_peermem")
    try:
        becomes(lambda: node.status()["labels"]["accelnode.io/nvidia.peermem.wait"], "true")
        becomes(lambda: node.status()["labels"]["accelnode.io/hygon.gpudirect"], "none")
        node.sh("accelnode snapshot /mnt/host.tar.gz")
        monkeypatch.delenv("ACCELNODE_CONFIG")
        for command in ("probe", "topo", "labels", "load --dry-run", "doctor"):
            status, live, _ = node.attempt(f"accelnode {command} -o json")
            replay = accelnode(*command.split(), "-o", "json", "--host-root", node.share / "host.tar.gz")
            answer = {key: value for key, value in json.loads(live).items() if key != "source"}
            assert (replay.returncode, json.loads(replay.stdout)) == (status, answer), command
        codes = {code for code, _ in troubles(json.loads(live))}
        assert codes == {"acs-redirect", "rdma-stack-mismatch", "reload-pending", "all-in-use"}
    finally:
        node.sh(f"{BUS} 0001:02:01.0")
