"""One Helm release on the real node, from install to uninstall. Each test builds on the one before."""

import json
from urllib.parse import urlencode

import pytest

from agent.cluster.api import ApiError
from tests.lab.control_plane import CHART
from tests.lab.machine import ALLOCATABLE, FORWARDED_PORT, MODULES, becomes, life, soon
from tests.lab.prepare import DRIVER_VERSIONS
from tests.lab.prometheus import scraping
from tests.support.agent import fetch

NAME, NAMESPACE = "chart-accelnode", "--namespace=chart"
OLD_DRIVER, NEW_DRIVER = DRIVER_VERSIONS
DRIVER_LABEL = "accelnode.io/nvidia.driver-container"
TREE = "/lib/modules/$(uname -r)/updates"
VALUES = {
    "crds": {"install": False},  # the lab has already installed the CRD
    "metrics": {"port": FORWARDED_PORT, "serviceMonitor": {"enabled": True, "interval": "2s"}},
    "drivers": {"nvidia": {"image": f"driver:{OLD_DRIVER}"}},
    "config": {"maintenance": {"force": True}, "metrics": {"timeoutSeconds": 60}},  # force: bare pods
}
# The Prometheus Operator's kind, without its schema.
ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
SERVICE_MONITORS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": ANYTHING}],
    },
}


@pytest.fixture(scope="module")
def node(agentless, cluster, tmp_path_factory):
    """A cold node with the chart installed, and a pod that was waiting for a GPU."""
    node, values = agentless, tmp_path_factory.mktemp("chart") / "values.json"
    values.write_text(json.dumps(VALUES))
    node.agent_address = f"10.0.2.15:{FORWARDED_PORT}"
    try:
        node.unload(*MODULES)
        node.sh("rm /dev/nvidia*")
        cluster.kubectl("apply", "-f", "-", stdin=SERVICE_MONITORS)
        cluster.kubectl("wait", "--for=condition=Established", "-f", "-", stdin=SERVICE_MONITORS)
        cluster.helm("install", "chart", CHART, NAMESPACE, "--create-namespace", "--values", values, "--wait")
        yield node
    finally:
        print(node.attempt("tail -n 60 /var/log/pods/chart_*/*/*.log")[1])
        del node.agent_address
        cluster.kubectl("delete", "pods", "--all")
        cluster.helm("uninstall", "chart", NAMESPACE, "--ignore-not-found", "--no-hooks")
        cluster.kubectl("delete", "jobs,pods", "--all", NAMESPACE)
        cluster.kubectl("delete", "namespace", "chart", "--ignore-not-found", "--wait=false")
        cluster.kubectl("delete", "--ignore-not-found", "-f", "-", stdin=SERVICE_MONITORS)
        cluster.kubectl("uncordon", "lab")
        if node.exists("/tmp/host-driver"):
            node.unload("nouveau", "nvidia_peermem", "nvidia_uvm", "nvidia")
            node.sh("umount -lR /run/nvidia/driver || :; rm -rf --one-file-system /run/nvidia* /run/mellanox")
            node.sh("cp -a /tmp/host-driver/usr /; rm -r /tmp/host-driver /usr/src/ofa_kernel")
            node.use_variant("good")


def pods(cluster, label=f"app.kubernetes.io/name={NAME}"):
    return cluster.get(f"/api/v1/namespaces/chart/pods?{urlencode({'labelSelector': label})}")["items"]


def driver_images(cluster):
    return [pod["spec"]["containers"][0]["image"] for pod in pods(cluster, "accelnode.io/driver=nvidia")]


def upgrade(cluster, *settings):
    cluster.helm(
        "upgrade", "chart", CHART, NAMESPACE, "--reuse-values", *(f"--set={each}" for each in settings)
    )


def upgrade_config(cluster, *settings):
    upgrade(cluster, *settings)
    # The kubelet refreshes a pod's ConfigMap within a minute or two, and at once when the pod changes.
    (agent,) = (pod["metadata"] for pod in pods(cluster))
    cluster.kubectl(
        "annotate", "pod", agent["name"], NAMESPACE, "--overwrite", f"at={agent['resourceVersion']}"
    )


def test_a_pod_gets_its_gpu_from_the_hosts_own_driver(node, cluster):
    soon(node.is_healthy)
    assert f"driver={OLD_DRIVER}" in node.start_pod("gpu", {"nvidia.com/gpu": 1}, "nvidia-smi")
    becomes(lambda: cluster.labels().get(DRIVER_LABEL), "false")
    assert driver_images(cluster) == []


def test_prometheus_scrapes_what_the_service_monitor_selects(node, cluster, tmp_path):
    """Debian's Prometheus has no Kubernetes discovery, so the test follows the monitor to its target."""

    def listed(kind, labels):
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        return json.loads(cluster.kubectl("get", kind, NAMESPACE, "--output=json", "-l", selector))["items"]

    def users():
        try:
            query = "accelnode_device_power_watts{pod='gpu'}"
            _, body = fetch(f"http://127.0.0.1:9090/api/v1/query?query={query}")
            return [each["metric"]["namespace"] for each in json.loads(body)["data"]["result"]]
        except (OSError, ValueError):
            return None

    monitor = cluster.get(f"/apis/monitoring.coreos.com/v1/namespaces/chart/servicemonitors/{NAME}")["spec"]
    (endpoint,), (service,) = monitor["endpoints"], listed("services", monitor["selector"]["matchLabels"])
    (found,) = listed("endpointslices", {"kubernetes.io/service-name": service["metadata"]["name"]})
    (port,) = (each["port"] for each in found["ports"] if each["name"] == endpoint["port"])
    assert [f"{each['addresses'][0]}:{port}" for each in found["endpoints"]] == [node.agent_address]

    job = {
        "job_name": "chart",
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint["honorLabels"],
    }
    job["static_configs"] = [{"targets": [f"127.0.0.1:{port}"], "labels": {"namespace": "chart"}}]
    with scraping(job, tmp_path):
        becomes(users, ["default"])


def test_the_agents_token_cannot_change_another_node(node, cluster):
    (agent,) = pods(cluster)
    api = cluster.api(
        node.sh(f"cat /var/lib/kubelet/pods/{agent['metadata']['uid']}/volumes/*/kube-api-*/token")
    )
    change = {"dryRun": "All"}, {"spec": {"unschedulable": True}}, "application/merge-patch+json"
    cluster.kubectl(
        "create", "-f", "-", stdin={"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}}
    )
    try:
        assert api.request("PATCH", "/api/v1/nodes/lab", *change)["spec"]["unschedulable"]
        with pytest.raises(ApiError, match="agent on lab may change only"):
            api.request("PATCH", "/api/v1/nodes/other", *change)
    finally:
        cluster.kubectl("delete", "pods", NAMESPACE, "--force", "--field-selector=spec.nodeName=other")
        cluster.kubectl("delete", "node", "other")


def test_an_upgrade_that_replaces_the_agent_disturbs_no_pod_and_no_label(node, cluster):
    soon(
        lambda: (
            "nvidia.com/gpu.memory" in cluster.labels()
            and cluster.labels() == cluster.labels() | node.status()["labels"]
        )
    )
    before, (agent,), user = cluster.node()["metadata"], pods(cluster), life(node.pod("gpu"))
    upgrade(cluster, "config.logLevel=info")
    cluster.kubectl("rollout", "status", f"daemonset/{NAME}", NAMESPACE, "--timeout=240s")
    soon(node.is_healthy)
    assert [life(pod) != life(agent) for pod in pods(cluster)] == [True]
    assert life(node.pod("gpu")) == user
    for each in cluster.history("lab", before["resourceVersion"]):
        assert each["metadata"]["labels"] == before["labels"]
    assert cluster.labels() == before["labels"]


@pytest.mark.slow
def test_a_stuck_read_keeps_the_agents_pod_neither_from_restarting_nor_from_being_replaced(node, cluster):
    def restarts():
        return [
            [each["restartCount"] for each in pod["status"]["containerStatuses"]] for pod in pods(cluster)
        ]

    def serves_beside_the_silent_nic():
        soon(lambda: [each["address"] for each in node.devices() if each["old"]] == [nic])
        becomes(node.allocatable, ALLOCATABLE)

    def start_a_modprobe_that_sticks():
        """The test stops the agent long before this modprobe's deadline."""
        rules = "/etc/modprobe.d/lab.conf"
        read = f"cat /sys/bus/pci/devices/{nic}/infiniband/*/ports/1/state"
        node.write(rules, f"install hycu rm {rules}; {read}; modprobe --ignore-install hycu\n")
        node.unload("hycu")
        soon(lambda: "query_port" in node.sh("for each in $(pidof cat); do cat /proc/$each/stack; done"))

    soon(node.is_healthy)
    with node.nic_in_reset() as nic:
        serves_beside_the_silent_nic()
        node.sh("kill -9 $(cat /run/accelnode/agent.lock)")
        becomes(restarts, [[1]])
        serves_beside_the_silent_nic()
        start_a_modprobe_that_sticks()
        cluster.kubectl("delete", "pod", pods(cluster)[0]["metadata"]["name"], NAMESPACE, "--timeout=240s")
        serves_beside_the_silent_nic()
        assert restarts() == [[0]]
    soon(node.is_healthy)
    becomes(node.stuck_threads, 0)


def test_a_driver_image_brings_a_node_with_nouveau_and_ofed_to_allocatable(node, cluster):
    files = "/usr/lib64/lib{cuda,nvidia-ml}.* /usr/bin/nvidia-smi"
    cluster.kubectl("delete", "pod", "gpu", "--ignore-not-found")
    node.sh(
        f"""
        mkdir /tmp/host-driver /usr/src/ofa_kernel; cp -a --parents {files} /tmp/host-driver
        rmmod nvidia_peermem nvidia_uvm nvidia; insmod {TREE}/nouveau.ko
        rm {TREE}/nvidia* {files}; depmod
        """
    )
    becomes(lambda: driver_images(cluster), [f"driver:{OLD_DRIVER}"])
    soon(lambda: node.exists("/run/nvidia/validations/.driver-ctr-ready"))
    soon(node.is_healthy)  # includes nvidia_peermem, so that was not built as a stub
    assert "nouveau" not in node.modules()
    assert f"driver={OLD_DRIVER}" in node.start_pod("gpu", {"nvidia.com/gpu": 1}, "nvidia-smi")


def test_a_new_driver_image_evicts_its_users_and_restarts_no_agent(node, cluster):
    node.start_pod("mlu", {"cambricon.com/mlu": 1})
    agents, bystander = [life(pod) for pod in pods(cluster)], soon(lambda: life(node.pod("mlu")))
    upgrade_config(cluster, f"drivers.nvidia.image=driver:{NEW_DRIVER}")
    becomes(lambda: cluster.labels().get("accelnode.io/nvidia.driver-version"), NEW_DRIVER)
    assert driver_images(cluster) == [f"driver:{NEW_DRIVER}"]
    assert cluster.kubectl("get", "pods", "--output=name").split() == ["pod/mlu"]
    # This pod can be scheduled only once the cordon is lifted.
    assert f"driver={NEW_DRIVER}" in node.start_pod("gpu", {"nvidia.com/gpu": 1}, "nvidia-smi")
    # Let the reload finish: the next test's cleanup refuses to run after an interrupted reload.
    becomes(lambda: node.reason("nvidia.reload"), "reloaded")
    assert node.allocatable() == ALLOCATABLE
    assert ([life(pod) for pod in pods(cluster)], life(node.pod("mlu"))) == (agents, bystander)


def test_uninstalling_leaves_nothing(node, cluster):
    cluster.kubectl("delete", "pods", "--all")
    cluster.helm("uninstall", "chart", NAMESPACE)

    after, cold = cluster.node(), node.cold["node"]
    assert after["metadata"]["labels"] == cold["metadata"]["labels"]
    assert after["metadata"]["annotations"] == cold["metadata"]["annotations"]
    assert (cluster.condition(), cluster.condition(kind="AcceleratorFault"), after["spec"]) == ({}, {}, {})
    places = "/var/lib/accelnode /run/accelnode /run/cdi /var/lib/kubelet/device-plugins/accelnode*"
    assert node.sh(f"find {places} ! -type d 2>/dev/null || :") == ""
    assert node.sh("systemctl list-units --quiet --all 'accelnode-*'") == ""
    kinds = "all,configmaps,secrets,serviceaccounts,roles,rolebindings,leases,servicemonitors"
    everywhere = (
        "clusterroles,clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings"
    )
    becomes(
        lambda: cluster.kubectl("get", kinds, NAMESPACE, "--output=name").split(),
        ["configmap/kube-root-ca.crt", "serviceaccount/default"],
    )
    assert NAME not in cluster.kubectl("get", everywhere, "--output=name")
    assert "/run/nvidia" not in node.sh("cat /proc/mounts")
