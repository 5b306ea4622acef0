"""Faults in a seeded order, under a pod that none of them may harm.

Each round has every fault once. SOAK_ROUNDS and SOAK_SEED give a longer run, or another order.
"""

import json
import os
import random

import pytest

from tests.lab.control_plane import SERVICE_ADDRESS
from tests.lab.machine import CONFIG, becomes, soon

ROUNDS, SEED = int(os.environ.get("SOAK_ROUNDS", "1")), int(os.environ.get("SOAK_SEED", "1"))
STATE = "/var/lib/accelnode"
KUBECONFIG = "/etc/kubernetes/accelnode.conf"
WITNESS = {"nvidia.com/gpu": 1}, "exec 3</dev/nvidiactl"


def output(node, name):
    return node.status()["outputs"][name]["reason"]


def tamper(cluster):
    """Falsifies a label and waits for the correction, which needs a working watch and credentials."""
    cluster.kubectl("label", "node", "lab", "--overwrite", "accelnode.io/nvidia.count=9")
    becomes(lambda: cluster.labels().get("accelnode.io/nvidia.count"), "2")


def rmmod(node, cluster, dice):
    node.unload(
        *dice.sample(("nvidia_peermem", "nvidia_uvm", "cambricon_peermem", "hycu", "unnamed", "ib_umad"), 3)
    )


def hot_plug_storm(node, cluster, dice):
    cards = dice.choices(("0001:04:00.0", "0002:05:00.0", "0001:06:00.0", "0002:06:00.0"), k=20)
    node.sh(
        f"""
        for card in {" ".join(cards)}; do
            echo 1 > /sys/bus/pci/devices/$card/remove; echo 1 > /sys/class/pci_bus/${{card%:*}}/rescan
        done
        """
    )


def kubelet_restart(node, cluster, dice):
    node.restart_kubelet()


def api_restart(node, cluster, dice):
    cluster.stop_api_server()
    try:
        becomes(lambda: output(node, "cluster"), "api-error")
        node.unload("cambricon_peermem")
        soon(lambda: "cambricon_peermem" in node.modules())
    finally:
        cluster.start_api_server()


def dead_watch(node, cluster, dice):
    """The agent's open connections lose every packet, as behind a load balancer that has forgotten them."""
    connections = [line.split() for line in node.sh("ss -Htnp dport = :443").splitlines()]
    ports = [words[3].rpartition(":")[2] for words in connections if f"pid={node.agent_pid()}," in words[-1]]
    assert ports
    rules = [f"pref 1 ipproto tcp {end} {port} blackhole" for port in ports for end in ("sport", "dport")]
    node.sh(
        "echo 0 > /proc/sys/net/ipv4/tcp_early_demux; ip rule add pref 2 lookup local; ip rule delete pref 0"
    )
    try:
        node.sh("; ".join(f"ip rule add {rule}" for rule in rules))
        tamper(cluster)
    finally:
        node.sh("; ".join(f"ip rule delete {rule}" for rule in rules))
        node.sh("ip rule add pref 0 lookup local; ip rule delete pref 2")


def token_rotation(node, cluster, dice):
    """The server forgets the old token when it restarts."""
    cluster.rotate_token("accelnode")
    node.write(KUBECONFIG, cluster.kubeconfig("accelnode", SERVICE_ADDRESS))
    cluster.stop_api_server()
    cluster.start_api_server()


def deleted_node(node, cluster, dice):
    # Recreate the Node as a kubelet registers it, without the devices. A kubelet that restarts on a Node
    # with no allocatable resources rejects all its pods.
    room = {
        name: amount for name, amount in cluster.node()["status"]["allocatable"].items() if "/" not in name
    }
    cluster.kubectl("delete", "node", "lab")
    becomes(lambda: output(node, "cluster"), "no-node")
    # Recreate the Node at once, or the garbage collector would delete its pods.
    cluster.create("v1", "Node", "lab", status={"capacity": room, "allocatable": room})
    node.sh("systemctl restart kubelet")


def kill(node, cluster, dice):
    pid = node.agent_pid()
    node.sh(f"rmmod cambricon_peermem; sleep {dice.uniform(0, 6):.1f}; kill -KILL {pid}")
    soon(lambda: node.agent_pid() not in (pid, "0"))


def full_disk(node, cluster, dice):
    node.sh(f"mount -t tmpfs -o size=4k full {STATE}; head -c 4096 /dev/zero > {STATE}/ballast")
    try:
        node.unload("nvidia_peermem")
        becomes(lambda: output(node, "state-file"), "write-failed")
        soon(lambda: "nvidia_peermem" in node.modules())
    finally:
        node.sh(f"umount --lazy {STATE}")


def corrupt_state(node, cluster, dice):
    pid = node.agent_pid()
    node.sh(f"kill -STOP {pid}; truncate --size {dice.randrange(1000)} {STATE}/state.json; kill -KILL {pid}")
    becomes(lambda: output(node, "state-file"), "set-aside")


def bad_config(node, cluster, dice):
    node.write(
        CONFIG, dice.choice(("vendors: [", "vendors: {nvidia: {replicas: -1}}", "alocation: {mode: off}"))
    )
    becomes(lambda: output(node, "config"), "bad-config")
    assert node.is_healthy()
    node.configure()


def reboot(node, cluster, dice):
    first = node.boot_id()
    cluster.kubectl("delete", "pod", "witness")
    node.sh("sync; systemctl --no-block reboot")
    becomes(lambda: cluster.labels()["accelnode.io/wait"], "true")
    assert cluster.node()["status"]["nodeInfo"]["bootID"] == first
    soon(lambda: node.boot_id() != first)
    node.sh("mount -t 9p -o trans=virtio share /mnt")
    soon(lambda: cluster.node()["status"]["nodeInfo"]["bootID"] != first and node.is_healthy())
    assert json.loads(node.sh("cat /run/accelnode/ready/all"))["bootId"] == node.boot_id()
    node.start_pod("witness", *WITNESS)


FAULTS = (
    *(rmmod, hot_plug_storm, kubelet_restart, api_restart, dead_watch, token_rotation, deleted_node),
    *(kill, full_disk, corrupt_state, bad_config, reboot),
)


def published(node, cluster):
    """What the agent publishes. `is_healthy` also checks it against the loaded modules."""
    status = node.status()
    return {
        "healthy": node.is_healthy(),
        "labels": {key: cluster.labels().get(key) for key in status["labels"]} == status["labels"],
        "wanted labels": status["labels"],
        "condition": cluster.condition().get("status"),
        "wait files": node.sh("ls --ignore '*.reload' /run/accelnode/ready"),  # those record past reloads
        "failing outputs": [name for name, each in status["outputs"].items() if each["state"] == "failed"],
    }


def held(node):
    pid = node.agent_pid()
    counts = node.sh(f"cd /proc/{pid}; ls fd | wc -l; ls task | wc -l; cat task/*/children | wc -w")
    return dict(zip(("descriptors", "threads", "children"), map(int, counts.split()), strict=True))


def descriptors(node):
    pid = node.agent_pid()
    return node.attempt(f"ls -l /proc/{pid}/fd; ss -Hxtanp | grep pid={pid},")[1]


@pytest.mark.slow
def test_after_every_fault_the_node_agrees_with_the_kernel_again(node, cluster):
    def leaks_nothing():
        now = held(node)
        within = all(now[name] <= limit for name, limit in limits.items())
        assert within, f"{now}, and at first {at_first}\n{descriptors(node)}\nAt first:\n{first_listing}"
        return True

    dice = random.Random(SEED)
    node.start_pod("witness", *WITNESS)
    witness = node.life("witness")
    tamper(cluster)
    soon(lambda: published(node, cluster)["labels"] and cluster.condition()["status"] == "True")
    expected, at_first = published(node, cluster), held(node)
    first_listing = descriptors(node)
    # gRPC's and urllib3's pools keep a few extra descriptors and threads once they have needed them.
    limits = {name: count + {"descriptors": 3, "threads": 3}.get(name, 0) for name, count in at_first.items()}
    for fault in (fault for _ in range(ROUNDS) for fault in dice.sample(FAULTS, len(FAULTS))):
        print(fault.__name__, held(node))
        fault(node, cluster, dice)
        witness = node.life("witness") if fault is reboot else witness
        tamper(cluster)
        becomes(lambda: published(node, cluster), expected)
        assert node.life("witness") == witness
        soon(leaks_nothing)
        node.forgive()
