"""PodUsageMonitors, with their pods and those pods' cgroups."""

from agent.cluster.monitors import MonitorService
from agent.configuration.schema import MonitorsConfig
from probes.root import HostRoot

CONTAINER = "c" * 64


def monitored_pods(host, count):
    """Returns the monitors and the pods, as the API server lists them."""
    monitors, pods = [], []
    host.write("/sys/fs/cgroup/cgroup.controllers")
    for number in range(count):
        uid = f"0a1b2c3d-0000-4000-8000-{number:012}"
        metadata = {"namespace": "team", "name": f"job-{number}", "resourceVersion": "1"}
        monitors.append({"metadata": metadata | {"uid": f"m{number}"}, "spec": {"speed": 3600}, "status": {}})
        container = {"name": "main", "containerID": f"any://{CONTAINER}", "state": {"running": {}}}
        status = {"phase": "Running", "containerStatuses": [container]}
        pods.append({"metadata": metadata | {"uid": uid}, "status": status})
        files = {"cpu.stat": "usage_usec 5", "memory.current": "1000", "memory.stat": "inactive_file 300"}
        for name, text in files.items():
            host.write(f"/sys/fs/cgroup/kubepods/pod{uid}/{CONTAINER}/{name}", text)
    return monitors, pods


def monitor_service(api, host, directory):
    config = MonitorsConfig(min_free_percent=0)
    return MonitorService(api, "node", HostRoot.open(host.root), directory, config, lambda: (None, {}))
