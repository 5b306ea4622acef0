"""How often a pod that has a GPU outlives a reboot of the lab's node, with the agent under systemd."""

import os

from tests.bench.lab import healthy_node
from tests.bench.report import print_table, progress
from tests.lab.machine import life, soon

BOOTS = int(os.environ.get("BOOTS", "6"))
POD = "witness"
TASKS = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"  # /run has only this boot's containers
# The lab's boot.sh lets a process run for 50 ms undisturbed, and each message of a registration would wait
# that long for the guest's one processor. From the kubelet's start on, the scheduler is as on a server.
SCHEDULER = """\
[Service]
ExecStartPre=/bin/sh -ec 'cd /sys/kernel/debug/sched; echo 3000000 >base_slice_ns'
ExecStartPre=/bin/sh -ec 'cd /sys/kernel/debug/sched; echo WAKEUP_PREEMPTION >features'
"""


def reboot(node):
    """Returns the reason why the kubelet rejected the pod, or None once the pod runs again."""

    def outcome():
        pod = node.pod(POD)
        if pod["status"]["phase"] == "Failed":
            return [pod["status"].get("reason", "Failed")]
        return node.exists(f"{TASKS}/{life(pod)[0].rpartition('/')[2]}") and [None]

    if POD not in node.pods():
        node.create_pod(POD, {"nvidia.com/gpu": 1}, "ls /dev/nvidiactl", restartPolicy="Always")
    node.life(POD)
    before = node.boot_id()
    # An orderly shutdown would wait 90 s for the pod's sandbox, which ignores SIGTERM.
    node.sh("sync; (sleep 1; sync; systemctl reboot --force --force) >/dev/null 2>&1 &")
    # Asking the guest would take its one processor from the two that race.
    soon(lambda: node.cluster.node()["status"]["nodeInfo"]["bootID"] != before)
    (rejection,) = soon(outcome)
    if rejection:
        node.cluster.kubectl("delete", "pod", POD)
    soon(node.is_healthy)
    return rejection


def seconds_to_register(node):
    """From the kubelet's socket to its log line about the GPUs, in this boot."""
    appeared = node.sh("stat -c %.6Y /var/lib/kubelet/device-plugins/kubelet.sock")
    line = node.sh("journalctl -b -u kubelet -o short-unix | grep 'Got registration.*nvidia.com/gpu'")
    return float(line.split()[0]) - float(appeared)


def measure(directory):
    rows = []
    with healthy_node(directory) as node:
        node.write("/etc/systemd/system/kubelet.service.d/scheduler.conf", SCHEDULER)
        for number in range(1, BOOTS + 1):
            rows.append((number, reboot(node) or "admitted", f"{seconds_to_register(node):.2f} s"))
            progress(
                f"reboot {number} of {BOOTS}: {rows[-1][1]}, {rows[-1][2]}, load {os.getloadavg()[0]:.1f}"
            )
    print_table(("Boot", "The pod", "Kubelet's socket to our registration"), rows)
    admitted = sum(row[1] == "admitted" for row in rows)
    print(f"\nA pod with a GPU was admitted again after {admitted} of {BOOTS} reboots, in the lab")
