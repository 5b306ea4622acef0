"""The installed agent under its systemd unit, on a real kernel and kubelet."""

import json
import re

import pytest

from tests.lab.machine import ALLOCATABLE, MODULES, becomes, soon

GPUS = "0001:03:00.0", "0002:03:00.0"
PEERMEM_FILE = "/run/accelnode/ready/nvidia.peermem"


def taints(node):
    return {taint["key"] for taint in node["spec"].get("taints", [])}


def test_a_cold_node_becomes_allocatable_for_every_vendor(node, cluster):
    assert not node.cold["modules"] & set(MODULES)
    assert "nvidiactl" not in node.cold["dev"]
    assert "accelnode.io/starting" in taints(node.cold["node"])

    assert node.modules() >= set(MODULES)
    assert "nouveau" not in node.modules()
    assert node.allocatable() == ALLOCATABLE
    assert node.sh("cat /sys/module/nvidia/parameters/NVreg_EnableStreamMemOPs") == "1"
    expected = {
        "accelnode.io/wait": "false",
        "accelnode.io/gpudirect": "builtin",
        **{
            f"accelnode.io/{name}.wait": "false"
            for name in ("mellanox", "nvidia", "cambricon", "hygon", "moffett")
        },
        "accelnode.io/nvidia.peermem.wait": "false",
        "accelnode.io/cambricon.peermem.wait": "false",
        "accelnode.io/mellanox.count": "2",  # the fabric-management slot is no NIC
        "accelnode.io/hygon.count": "2",  # nor is the CPU's root complex a card
        "accelnode.io/moffett.count": "3",
        "accelnode.io/cambricon.model": "MLU590-M9",
        "accelnode.io/nvidia.driver-version": "570.133.20",
        "feature.node.kubernetes.io/pci-15b3.present": "true",
        "feature.node.kubernetes.io/rdma.available": "true",
        "network.nvidia.com/operator.mofed.wait": "false",
        "nvidia.com/gpu.present": "true",
        "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
    }
    becomes(lambda: {key: cluster.labels().get(key) for key in expected}, expected)
    becomes(lambda: cluster.condition().get("status"), "True")
    becomes(lambda: taints(cluster.node()), set())
    assert node.sh("accelnode wait all nvidia.peermem moffett.device-plugin --timeout 60") == ""


def test_nvidia_nodes_are_created_with_their_links(node):
    uvm = int(re.search(r"(\d+) nvidia-uvm", node.sh("cat /proc/devices"))[1])
    for name, number in (("nvidiactl", "195:255"), ("nvidia1", "195:1"), ("nvidia-uvm-tools", f"{uvm}:1")):
        assert node.sh(f"stat -c '%Hr:%Lr %a' /dev/{name}") == f"{number} 666"
        assert node.sh(f"realpath /dev/char/{number}") == f"/dev/{name}"


def test_a_node_that_lacks_only_its_link_is_kept(node):
    inode = node.sh("stat -c %i /dev/nvidia1")
    node.sh("rm /dev/char/195:1 && systemctl restart accelnode")
    soon(lambda: "linked /dev/nvidia1 from /dev/char" in node.sh("journalctl -u accelnode"))
    assert node.sh("stat -Lc %i /dev/char/195:1") == inode


def test_probe_needs_no_root(node):
    output = node.sh("setpriv --reuid 65534 --regid 65534 --clear-groups accelnode probe -o json")
    devices = {device["address"]: device for device in json.loads(output)["devices"]}
    assert [(devices[gpu]["numaNode"], devices[gpu]["driver"]) for gpu in GPUS] == [
        (0, "nvidia"),
        (1, "nvidia"),
    ]
    assert devices["0003:00:05.0"]["numaNode"] is None
    assert devices["0001:04:00.0"]["rdmaDevices"] == ["mlx5_0"]


def test_a_pod_gets_its_devices_and_no_other(node):
    nodes = "/dev/nvidia* /dev/cambricon* /dev/dri/* /dev/kfd /dev/x???????? /dev/infiniband/*"
    script = f"for node in {nodes}; do if [ -c $node ]; then : <$node; echo $node; fi; done; env"
    accelerators = dict.fromkeys(ALLOCATABLE.keys() - {"rdma/rdma_shared_device_a"}, 1)
    seen = [node.start_pod(name, accelerators, script) for name in ("first", "second")]
    devices = node.devices()
    shared = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/cambricon_ctl", "/dev/kfd"}
    given = [[d for d in devices if words & set(d["deviceNodes"])] for words in seen]
    for words, cards in zip(seen, given, strict=True):
        assert sorted(card["vendor"] for card in cards) == ["cambricon", "hygon", "moffett", "nvidia"]
        assert {word for word in words if word.startswith("/dev/")} == shared.union(
            *(card["deviceNodes"] for card in cards)
        )
        assert f"NVIDIA_VISIBLE_DEVICES={next(card['uuid'] for card in cards if card['uuid'])}" in words
    assert not any(card in given[1] for card in given[0])

    rdma = node.start_pod("rdma", {"rdma/rdma_shared_device_a": 1}, script)
    nics = {path for device in devices if device["role"] == "nic" for path in device["deviceNodes"]}
    assert len(nics) == 2
    assert {word for word in rdma if word.startswith("/dev/")} == nics | {"/dev/infiniband/rdma_cm"}


def test_removed_peermem_withdraws_its_wait_file_and_heals(node, cluster):
    labels = cluster.labels()
    # Poll inside the guest: the file is gone only for the few seconds before the agent reloads the module.
    watch = f"rmmod nvidia_peermem; while [ -e {PEERMEM_FILE} ]; do sleep 0.1; done; ls /run/accelnode/ready"
    remaining = node.sh(f"timeout 20 sh -ec '{watch}'").split()
    assert {"all", "nvidia", "nvidia.driver", "cambricon.peermem"} <= set(remaining)
    soon(lambda: node.exists(PEERMEM_FILE))
    assert "nvidia_peermem" in node.modules()
    assert cluster.labels() == labels
    soon(lambda: any(event["reason"] == "PeermemWaiting" for event in cluster.events()))


def test_a_module_removed_three_times_stays_out_until_load(node):
    for _ in range(3):
        soon(lambda: node.exists(PEERMEM_FILE) and "nvidia_peermem" in node.modules())
        node.sh("rmmod nvidia_peermem")
    becomes(lambda: node.reason("nvidia.peermem"), "kept-out")
    node.sh("systemctl restart accelnode")
    assert node.reason("nvidia.peermem") == "kept-out"
    node.sh("accelnode load nvidia")
    becomes(lambda: node.reason("nvidia.peermem"), "loaded")


def test_hot_unplug_and_replug(node, cluster):
    node.sh(f"echo 1 > /sys/bus/pci/devices/{GPUS[0]}/remove")
    becomes(node.allocatable, ALLOCATABLE | {"nvidia.com/gpu": "1"})
    becomes(lambda: cluster.labels()["accelnode.io/nvidia.count"], "1")
    node.sh("echo 1 > /sys/class/pci_bus/0001:03/rescan")
    becomes(node.allocatable, ALLOCATABLE)
    assert cluster.node()["status"]["capacity"]["nvidia.com/gpu"] == "2"  # it came back under the same id


def test_kubelet_restarts(node):
    node.start_pod("before", {"nvidia.com/gpu": 1})
    for _ in range(2):
        node.restart_kubelet()
    assert "nvidiactl" in node.start_pod("after", {"nvidia.com/gpu": 1})
    assert node.pod("before")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_an_agent_restart_changes_nothing(node, cluster):
    def observed():
        checkpoint = json.loads(node.sh("cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"))
        return {
            "ids": {name: sorted(ids or ()) for name, ids in checkpoint["Data"]["RegisteredDevices"].items()},
            "labels": cluster.labels(),
            "condition": cluster.condition(),
            "writes": cluster.agent_writes(),
            "modules": node.sh("cut -d ' ' -f 1,6 /proc/modules"),
            "container": node.pod("steady")["status"]["containerStatuses"][0]["state"],
        }

    node.start_pod("steady", {"cambricon.com/mlu": 1})
    soon(lambda: node.pod("steady")["status"]["phase"] == "Running")
    before = observed()
    node.sh("systemctl stop accelnode")
    assert node.exists(PEERMEM_FILE)
    node.sh("systemctl start accelnode")
    soon(lambda: node.is_healthy() and node.status()["outputs"]["cluster"]["state"] == "ready")
    becomes(observed, before)


@pytest.mark.parametrize(
    ("variant", "reason", "evidence"),
    [
        ("stub", "built-without-peer-api", "Invalid argument"),
        ("stale", "rdma-stack-mismatch", "disagrees about version of symbol ib_register_peer_memory_client"),
    ],
)
def test_peermem_that_fails_with_einval_is_explained(node, cluster, variant, reason, evidence):
    node.use_variant(variant)
    node.sh("rmmod nvidia_peermem")
    becomes(lambda: node.reason("nvidia.peermem"), reason)
    assert evidence in "\n".join(node.component("nvidia.peermem")["evidence"])
    status, output, _ = node.attempt("accelnode load nvidia")
    assert (status, evidence in output, "Fix: Rebuild" in output) == (1, True, True)

    assert node.allocatable() == ALLOCATABLE
    assert cluster.condition()["status"] == "True"
    assert "nvidiactl" in node.start_pod("anyway", {"nvidia.com/gpu": 1})
    if variant == "stub":
        becomes(lambda: cluster.labels()["accelnode.io/nvidia.peermem.wait"], "true")
        assert (
            cluster.labels()["accelnode.io/wait"] == cluster.labels()["accelnode.io/nvidia.wait"] == "false"
        )

    node.use_variant("good")  # a rebuilt module is noticed without any other step
    becomes(lambda: node.reason("nvidia.peermem"), "loaded")


def test_a_stale_uvm_node_is_replaced(node):
    node.write("/etc/modprobe.d/lab.conf", "options nvidia_uvm major=400\n")
    node.sh("rmmod nvidia_uvm")
    becomes(lambda: node.sh("stat -c %Hr /dev/nvidia-uvm"), "400")


def test_nothing_is_loaded_while_an_ofed_container_replaces_the_stack(node):
    lock = "/run/mellanox/drivers/.lock"
    node.write(lock, "")
    node.sh(f"systemd-run --unit ofed --collect flock {lock} sleep infinity")
    try:
        soon(lambda: node.attempt(f"flock --nonblock --shared {lock} true")[0] == 1)
        node.unload("nvidia_peermem", "cambricon_peermem", "mlx5_ib")
        becomes(lambda: node.reason("nvidia.peermem"), "installer-at-work")
        assert node.attempt("accelnode load")[0] == 1
        assert not node.modules() & {"nvidia_peermem", "mlx5_ib"}
        assert node.reason("nvidia.driver") == "verified"
    finally:
        node.sh("systemctl stop ofed")
    soon(node.is_healthy)
    assert node.exists(lock)


def test_cambricons_gdr_module_is_loaded_once_it_is_installed(node):
    node.use_variant("gdr")
    try:
        soon(
            lambda: (
                "cambricon_gdrdrv" in node.modules()
                and "cambricon_gdr" in node.sh("cat /run/cdi/*cambricon.json")
            )
        )
        soon(node.is_healthy)
        assert "cambricon_gdr" in node.start_pod("gdr", {"cambricon.com/mlu": 1})
    finally:
        node.cluster.kubectl("delete", "pods", "--all")
        node.sh("rm /lib/modules/$(uname -r)/updates/cambricon-gdrdrv.ko; depmod")
        node.unload("cambricon_gdrdrv")


def test_a_kubelet_is_found_under_another_root(node):
    """k0s moves the kubelet's root, but the device plugins' directory stays where it is."""
    drop_in = "/run/systemd/system/kubelet.service.d"
    command = node.sh("tr '\\0' ' ' </proc/$(systemctl show -P MainPID kubelet)/cmdline")
    node.write(
        f"{drop_in}/k0s.conf", f"[Service]\nExecStart=\nExecStart={command} --root-dir=/var/lib/k0s/kubelet\n"
    )
    try:
        node.sh("systemctl daemon-reload")
        node.restart_kubelet()
        soon(lambda: node.exists("/var/lib/k0s/kubelet/pod-resources/kubelet.sock"))
        node.start_pod("holder", {"hygon.com/dcu": 1})
        soon(lambda: "holder" in node.get("/metrics"))
    finally:
        node.cluster.kubectl("delete", "pods", "--all")
        node.sh(f"rm -r {drop_in}; systemctl daemon-reload")
        node.restart_kubelet()
    soon(lambda: node.is_healthy() and not node.status()["findings"])


def test_a_blacklist_is_honoured_and_named(node):
    node.write("/etc/modprobe.d/lab.conf", "blacklist cambricon-peermem\n")
    node.sh("rmmod cambricon_peermem")
    becomes(lambda: node.reason("cambricon.peermem"), "blacklisted")
    assert "/etc/modprobe.d/lab.conf:1" in node.component("cambricon.peermem")["remedy"]


def test_moffett_is_ready_only_once_its_firmware_runs(node):
    node.sh("touch /run/bootloader-1; echo 1 > /sys/bus/pci/devices/0003:00:06.0/remove")
    node.sh("echo 1 > /sys/class/pci_bus/0003:00/rescan")
    becomes(lambda: node.reason("moffett.driver"), "firmware")
    becomes(node.allocatable, ALLOCATABLE | {"moffett.ai/spu": "2"})
    node.sh("rm /run/bootloader-1")
    becomes(node.allocatable, ALLOCATABLE)


def test_the_watchdog_ends_a_frozen_agent(node):
    frozen = node.agent_pid()
    node.sh(f"kill -STOP {frozen}")
    soon(lambda: node.agent_pid() not in (frozen, "0"))
    assert "Watchdog timeout" in node.sh("journalctl -u accelnode -n 50 --no-pager")
    soon(node.is_healthy)
