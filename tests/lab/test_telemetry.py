"""Readings and monitors on the real kernel, kubelet and cgroups."""

import json

from tests.lab.machine import becomes, soon
from tests.support.agent import samples


def monitor(cluster, name, **spec):
    body = {"apiVersion": "accelnode.io/v1alpha1", "kind": "PodUsageMonitor", "metadata": {"name": name}}
    cluster.kubectl("create", "-f", "-", stdin=body | {"spec": spec})
    return lambda: json.loads(cluster.kubectl("get", "pm", name, "-o", "json"))["status"]


def test_every_vendor_has_readings_and_labels_from_them(node, cluster):
    page = samples(node.get("/metrics"))
    heat = {name.partition("vendor=")[2][:-1]: value for name, value in page.items() if "sensor=chip" in name}
    assert heat == {"nvidia": 61, "cambricon": 52, "moffett": 43}
    assert [value for name, value in page.items() if "engine=compute" in name and "hygon" in name] == [
        0.25
    ] * 2
    becomes(lambda: cluster.labels().get("nvidia.com/gpu.memory"), "81559")


def test_a_hung_library_leaves_allocate_answering(node, cluster):
    node.sh("echo hang > /run/nvml-trouble")
    try:
        becomes(lambda: node.reason("nvidia.metrics"), "library-hung")
        becomes(lambda: cluster.condition()["status"], "Unknown")
        assert "nvidiactl" in node.start_pod("anyway", {"nvidia.com/gpu": 1})
        assert node.reason("cambricon.metrics") == "sampling"
        assert int(node.sh("cat /proc/[0-9]*/cmdline | tr '\\0' ' ' | grep -o 'worke[r] nvml' | wc -l")) <= 1
    finally:
        node.sh("rm /run/nvml-trouble")


def test_a_pod_is_named_on_its_device_and_a_monitor_follows_it_to_completed(node, cluster):
    status = monitor(cluster, "job", speed=1, logdir="runs")
    assert status() == {"phase": "Pending"}
    node.start_pod("job", {"nvidia.com/gpu": 1}, "true", then="until [ -e /dev/stop ]; do sleep 1; done")
    soon(lambda: any("pod=job" in name for name in samples(node.get("/metrics")) if "power_watts" in name))
    becomes(lambda: status()["phase"], "Running")
    assert (status()["node"], status()["logPath"]) == ("lab", "/var/log/accelnode/default/runs/job.jsonl")

    def lines():
        return [json.loads(line) for line in node.sh(f"cat {status()['logPath']}").splitlines()]

    (container,) = soon(lambda: [c for c in lines()[-1]["containers"] if c["devices"] and "cpuCores" in c])
    assert container["memoryBytes"] > 0
    assert container["devices"][0]["utilization"] == 0.87

    before = lines()
    node.sh("systemctl restart accelnode")
    node.sh(
        "touch /proc/$(grep -l '/dev/sto[p]' /proc/[0-9]*/cmdline | head -1 | cut -d / -f 3)/root/dev/stop"
    )
    becomes(lambda: (status()["phase"], status()["reason"]), ("Completed", "PodSucceeded"))
    assert (lines()[: len(before)], lines()[-1]["phase"]) == (before, "Succeeded")


def test_a_running_pod_that_is_deleted_completes_its_monitor(node, cluster):
    node.start_pod("killed", {})
    status = monitor(cluster, "killed")
    becomes(lambda: status()["phase"], "Running")
    cluster.kubectl("delete", "pod", "killed")
    becomes(lambda: (status()["phase"], status()["reason"]), ("Completed", "PodDeleted"))
