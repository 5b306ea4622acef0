"""`daemonset.yaml` as it ships, on the oldest Kubernetes that we support and a containerd with CDI off.

The running guest moves to a second cluster, which saves booting another guest.
"""

import shutil

import pytest

from tests.lab.control_plane import CHART, OLD_BIN, ControlPlane
from tests.lab.machine import MODULES, becomes, soon
from tests.lab.prepare import REPOSITORY
from tests.support.agent import Agent, samples

CONTAINERD = "/etc/containerd/config.toml"


class OldControlPlane(ControlPlane):
    bin = OLD_BIN
    gates = ""
    address = service_address = "10.96.0.1"


@pytest.fixture
def old_cluster(loopback, tmp_path):
    with OldControlPlane.beside(tmp_path) as plane:
        yield plane


@pytest.fixture
def old_node(agentless, old_cluster):
    node, usual = agentless, agentless.cluster
    shutil.copy(OLD_BIN / "kubelet", node.share)
    node.write("/tmp/old.conf", old_cluster.kubeconfig("system:node:lab"))
    try:
        node.cluster = old_cluster
        node.unload(*MODULES)
        node.sh(
            f"""
            systemctl stop kubelet; mv /var/lib/kubelet /var/lib/kubelet.kept; rm /dev/nvidia*
            sed -i 's/enable_cdi = true/enable_cdi = false/' {CONTAINERD}; systemctl restart containerd
            # As a cloud's installer leaves it.
            mkdir -p /usr/local/nvidia/bin /usr/local/nvidia/lib64; cd /usr/local/nvidia
            mv /usr/bin/nvidia-smi bin; mv /usr/lib64/lib{{cuda,nvidia-ml}}.* lib64
            sed '/containerRuntimeEndpoint/d; /registerWithTaints/,$d' \
                /etc/kubernetes/kubelet.yaml >/tmp/old.yaml
            systemd-run --unit old-kubelet --collect /mnt/kubelet --config /tmp/old.yaml \
                --kubeconfig /tmp/old.conf --container-runtime-endpoint unix:///run/containerd/containerd.sock
            """
        )
        yield node
    finally:
        print(node.attempt("journalctl -u old-kubelet -n 15; cat /var/log/pods/accelnode_*/*/*.log")[1])
        node.cluster = usual
        try:
            old_cluster.kubectl("delete", "daemonsets,pods", "--all", "--all-namespaces", "--timeout=240s")
            becomes(
                lambda: node.sh("ctr -n k8s.io tasks list --quiet; grep kubelet/pods /proc/mounts || :"), ""
            )
        finally:
            node.sh(
                f"""
                systemctl stop old-kubelet; rm /mnt/kubelet /tmp/old.*
                cd /usr/local; mv nvidia/bin/* /usr/bin; mv nvidia/lib64/* /usr/lib64; rm -r nvidia
                rm -rf --one-file-system /var/lib/kubelet; mv /var/lib/kubelet.kept /var/lib/kubelet
                sed -i 's/enable_cdi = false/enable_cdi = true/' {CONTAINERD}
                systemctl restart containerd; systemctl start kubelet
                """
            )


def test_a_cold_node_gives_a_pending_pod_its_gpu_and_heals(old_node, old_cluster):
    node, cluster = old_node, old_cluster
    assert soon(cluster.node)["status"]["nodeInfo"]["kubeletVersion"].startswith("v1.25.3")
    soon(lambda: not cluster.node()["spec"].get("taints"))
    node.create_pod("gpu", {"nvidia.com/gpu": 1}, "ls /dev; nvidia-smi")
    soon(lambda: "Insufficient nvidia.com/gpu" in str(node.pod("gpu")["status"]))

    cluster.kubectl("apply", "-f", REPOSITORY / "daemonset.yaml")
    seen = node.pod_output("gpu")
    assert len(seen & {"nvidia0", "nvidia1"}) == len(seen & {"gpu=/dev/nvidia0", "gpu=/dev/nvidia1"}) == 1
    assert {"nvidiactl", "driver=570.133.20"} <= seen
    soon(node.is_healthy)
    becomes(lambda: cluster.labels().get("accelnode.io/cambricon.peermem.wait"), "false")
    cluster.kubectl("rollout", "status", "daemonset/accelnode", "--namespace=accelnode", "--timeout=240s")

    def power():
        return sorted(v for name, v in samples(node.get("/metrics")).items() if "device_power_watts" in name)

    becomes(power, [2, 2, 2, 210, 210, 312.5, 312.5])
    assert "/usr/local/nvidia/lib64/libnvidia-ml.so" in node.component("nvidia.metrics")["message"]

    node.sh("rmmod cambricon_peermem")
    soon(lambda: "cambricon_peermem" in node.modules())

    seen = node.start_pod("mlu", {"cambricon.com/mlu": 1})
    assert len(seen & {"cambricon_dev0", "cambricon_dev1"}) == 1
    assert "cambricon_ctl" in seen


def test_helm_3_installs_the_chart_without_the_policy(old_cluster):
    notes = old_cluster.helm("install", "accelnode", CHART, "--namespace=accelnode", "--create-namespace")
    assert "cannot confine an agent to its own Node" in notes
    assert old_cluster.get("/apis/apps/v1/namespaces/accelnode/daemonsets/accelnode")


def test_dra_mode_says_that_the_cluster_has_no_dra(old_cluster, host, tmp_path):
    host.add_gpu()
    old_cluster.create("v1", "Node", "old")
    agent = Agent(host, tmp_path)
    options = "--node-name=old", "--kubeconfig", old_cluster.directory / "admin.conf"
    try:
        agent.start(
            *options, "--kubelet-dir", tmp_path, "--cdi-dir", tmp_path, config="allocation: {mode: dra}"
        )
        becomes(lambda: agent.reason("nvidia.device-plugin"), "dra-unsupported")
        assert "Kubernetes 1.34" in agent.component("nvidia.device-plugin")["remedy"]
    finally:
        agent.stop()
