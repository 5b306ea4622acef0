"""A harmless and a fatal fault of a GPU, a switch and a NIC on the real kernel, and each one's remedy."""

import json
import shlex

import pytest

from tests.lab.machine import ALLOCATABLE, becomes, command_in, soon
from tests.support.agent import samples

GPU, NIC, SWITCH = "0001:03:00.0", "0001:04:00.0", "0003:00:0a.0"
TOOLS = {
    # The real nvidia-smi refuses a reset while any process has the GPU open, as our NVML worker does.
    "nvidia-smi": """if grep -qs libnvidia-ml /proc/[0-9]*/maps; then
        echo 'In use by another client'; exit 255; fi""",
    "mstfwreset": "",
}


@pytest.fixture
def tools(node):
    """Stand-ins for the vendors' reset tools, which record their arguments."""
    for name, script in TOOLS.items():
        node.write(f"/tmp/tools/{name}", f'#!/bin/sh\n{script}\necho {name} "$@" > /tmp/tools/ran\n')
    node.sh("chmod +x /tmp/tools/*")
    yield
    node.sh("rm -r /tmp/tools")


@pytest.fixture
def switch(node):
    def plug(ids):
        record = f"bus.Function('{SWITCH}', '{ids}', 0x068000).record()"
        node.sh(f"""cd /opt/lab; python3 -Bc "import bus; open('/proc/labbus', 'wb', 0).write({record})" """)

    plug("10de:22a3")
    node.sh("echo 1 > /sys/class/pci_bus/0003:00/rescan")
    becomes(lambda: {each["address"]: each["state"] for each in node.devices()}.get(SWITCH), "ready")
    yield
    plug("ffff:ffff")
    node.sh(f"echo 1 > /sys/bus/pci/devices/{SWITCH}/remove")
    soon(lambda: SWITCH not in {each["address"] for each in node.devices()})


def log(node, address, code, line):
    node.sh(f"echo {shlex.quote(line)} > /dev/kmsg")
    key = f"accelnode_device_faults_total{{address={address},code={code},"
    soon(lambda: any(name.startswith(key) for name in samples(node.get("/metrics"))))


def harmless(node, *fault):
    log(node, *fault)
    assert (node.is_healthy(), node.status()["findings"]) == (True, [])


def fatal(node, address, code, line):
    """Returns the command in the remedy."""
    log(node, address, code, line)
    becomes(lambda: node.cluster.condition()["reason"], "DeviceFault")
    soon(
        lambda: any(address in each["message"] and code in each["message"] for each in node.cluster.events())
    )
    status, output, _ = node.attempt("accelnode doctor -o json")
    (finding,) = json.loads(output)["findings"]
    assert (status, finding["subject"], finding["fault"]) == (1, address, code)
    return command_in(finding)


def run_remedy(node, command):
    """Runs the remedy. Returns the command line that the vendor's tool got."""
    assert "cleared" in node.sh(f"PATH=/tmp/tools:$PATH; {command}")
    soon(node.is_healthy)
    return node.sh("cat /tmp/tools/ran")


def test_a_gpu(node, tools):
    xid = f"NVRM: Xid (PCI:{GPU[:-2]}): "
    harmless(node, GPU, "xid-145", xid + "145, RLW_SRC_TRACK Nonfatal XC1 i0 Link 12 (0x040988e2 0x00000008)")
    remedy = fatal(node, GPU, "xid-149", xid + "149, NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x004505c6 0x0)")
    becomes(node.allocatable, ALLOCATABLE | {"nvidia.com/gpu": "1"})
    node.sh("systemctl restart accelnode")
    assert node.reason("nvidia.health") == "device-fault"
    becomes(lambda: node.reason("nvidia.metrics"), "sampling")
    assert node.attempt("/tmp/tools/nvidia-smi --gpu-reset")[0] == 255  # so the remedy must hold first
    assert run_remedy(node, remedy) == f"nvidia-smi --gpu-reset -i {GPU}"


def test_a_switch(node, tools, switch):
    sxid = f"nvidia-nvswitch0: SXid (PCI:{SWITCH}): "
    harmless(node, SWITCH, "sxid-22013", sxid + "22013, Non-fatal, Link 57 Minion Link DLREQ interrupt")
    remedy = fatal(node, SWITCH, "sxid-20034", sxid + "20034, Fatal, Link 30 LTSSM Fault Up")
    becomes(node.allocatable, ALLOCATABLE | {"nvidia.com/gpu": "0"})
    assert run_remedy(node, remedy) == "nvidia-smi --gpu-reset"


def test_a_nic(node, tools):
    mlx5 = f"mlx5_core {NIC}: poll_health:801:(pid 0): "
    harmless(node, NIC, "nic-syndrome", mlx5 + "Health issue observed, firmware error, severity(6) INFO:")
    remedy = fatal(node, NIC, "nic-stalled", mlx5 + "device's health compromised - reached miss count")
    assert [each["address"] for each in node.devices() if each["healthy"] is False] == [NIC]
    assert run_remedy(node, remedy) == f"mstfwreset -d {NIC} -y reset"


def test_a_narrow_link_is_an_event_and_withdraws_nothing(node, cluster):
    node.sh(f"python3 /opt/lab/bus.py {GPU} lanes=8")
    try:
        assert "link-degraded" in node.sh("accelnode doctor")
        soon(lambda: any(e["reason"] == "LinkDegraded" and GPU in e["message"] for e in cluster.events()))
        assert (node.is_healthy(), cluster.condition()["status"]) == (True, "True")
    finally:
        node.sh(f"python3 /opt/lab/bus.py {GPU}; accelnode doctor")
