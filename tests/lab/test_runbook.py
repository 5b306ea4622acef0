"""docs/runbook.md as it is written, with the agent as a DaemonSet. Each test builds on the one before."""

import json
import re
import subprocess

import pytest
import yaml

from agent import __version__
from tests.lab.machine import becomes, soon
from tests.lab.prepare import DRIVER_VERSIONS, REPOSITORY
from tests.support.agent import report

OLD, NEW = DRIVER_VERSIONS
GPU = "0001:03:00.0"
REGISTRY = "registry.example.com/gpu"
VARIABLES = {"REGISTRY": REGISTRY, "NODE": "lab", "ADDRESS": GPU, "VERSION": NEW}
FLAGS = "accelnode.io/wait", "accelnode.io/mellanox.wait", "network.nvidia.com/operator.mofed.wait"
# A fake apt-get, since the guest has no repository. It loads the module, as the real packages' service does.
APT_GET = """\
#!/bin/sh -e
test ! -d /sys/module/nvidia
test "$(readlink /proc/self/ns/mnt)" = "$(readlink /proc/1/ns/mnt)"
version=${3#cuda-drivers=}; version=${version%-1}
modprobe nvidia
cp /opt/variants/$(cat /opt/variant-$version)/*.ko /lib/modules/$(uname -r)/updates/; depmod
for library in /usr/lib64/libnvidia-ml.so /usr/lib64/libcuda.so; do
    mv $library.5* $library.$version; ln -sfr $library.$version $library.1
done
"""


class Runbook:
    def __init__(self, cluster, directory):
        text = (REPOSITORY / "docs/runbook.md").read_text().replace("\\\n", "")
        sections = (section.partition("\n")[::2] for section in text.split("\n## ")[1:])
        self.left = {
            title: re.findall(r"(?m)(?:^|(?<=\| `))(?:kubectl|helm) [^`\n]*", body)
            for title, body in sections
        }
        self.cluster, self.directory = cluster, directory
        (directory / "packaging").symlink_to(REPOSITORY / "packaging")

    def next(self, title, status=0):
        """Runs the section's next command, and returns all that it printed."""
        command = self.left[title].pop(0)
        done = subprocess.run(
            ["bash", "-uc", command],
            cwd=self.directory,
            env=self.cluster.environment | VARIABLES,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        print(f"$ {command}\n{done.stdout}")
        assert done.returncode == status
        return done.stdout


@pytest.fixture(scope="module")
def runbook(agentless, cluster, tmp_path_factory):
    node, manifest = agentless, REPOSITORY / "daemonset.yaml"
    images = {"busybox:lab": "docker.io/library/debian:13-slim"}
    images[f"accelnode:{__version__}"] = f"{REGISTRY}/accelnode:{__version__}"
    for ours, theirs in images.items():
        node.sh(f"ctr -n k8s.io images tag --force docker.io/library/{ours} {theirs}")
    node.sh("systemctl disable accelnode; systemctl stop 'accelnode-shutdown-*'")
    # Delete what the lab applied from this manifest: the Helm release uses the same names.
    objects = [each for each in yaml.safe_load_all(manifest.read_text()) if each["kind"] != "Namespace"]
    everything = {"apiVersion": "v1", "kind": "List", "items": objects}
    cluster.kubectl("delete", "--ignore-not-found", "-f", "-", stdin=everything)
    # The lab's own agent has left its condition, on which the runbook's `kubectl wait` would return at once.
    patch = json.dumps({"status": {"conditions": [{"type": "AcceleratorsReady", "$patch": "delete"}]}})
    cluster.kubectl("patch", "node", "lab", "--subresource=status", f"--patch={patch}")
    assert not cluster.condition()
    try:
        yield Runbook(cluster, tmp_path_factory.mktemp("runbook"))
    finally:
        print(node.attempt("tail -n 60 /var/log/pods/accelnode_*/*/*.log; journalctl -u 'accelnode-*'")[1])
        cluster.kubectl("delete", "daemonsets,pods", "--all")
        cluster.helm("uninstall", "accelnode", "--namespace=accelnode", "--ignore-not-found", "--no-hooks")
        cluster.kubectl("wait", "--for=delete", "pods", "--all", "--namespace=accelnode", "--timeout=240s")
        cluster.kubectl("uncordon", "lab")
        cluster.grant_agents()
        if node.attempt(f"test -e /usr/lib64/libcuda.so.{NEW}")[0] == 0:
            node.unload("nvidia_peermem", "nvidia_uvm", "nvidia")
            node.sh(f"/usr/local/sbin/apt-get install --yes cuda-drivers={OLD}-1; rmmod nvidia")
        node.sh(
            "rm -f /usr/local/sbin/apt-get /etc/systemd/system.conf.d/lab.conf; systemctl enable accelnode"
        )


@pytest.fixture
def node(agentless):
    return agentless


def condition(cluster):
    found = cluster.condition(kind="AcceleratorFault")
    return found.get("status"), found.get("reason")


def test_from_the_first_install_to_a_pod_on_a_gpu(runbook, cluster):
    title = "From the first install to a pod on a GPU"
    runbook.next(title)
    runbook.next(title)
    # Unlike the condition, the first health verdict also waits for peer memory and the first samples.
    becomes(lambda: cluster.labels().get("accelnode.io/health"), "ok")
    printed = [runbook.next(title) for _ in list(runbook.left[title])]
    assert re.search(r"(?m)^lab +ok .*2 x NVIDIA H100 80GB HBM3", printed[0])
    assert f"driver={OLD}" in printed[-2]
    assert condition(cluster) == ("False", "NoFault")


def test_accepting_a_node(runbook, node, cluster):
    """The check runs in the agent's pod, with workers in the host's root. Stand-in NICs move no data."""
    node.write("/run/cuda-trouble", f"corrupt@{GPU}")
    for name, call in (("cndrv", "cnInit=100100"), ("hip", "hipInit=2")):  # out of memory, which is quick
        node.write(f"/run/{name}-trouble", call)
    try:
        said = runbook.next("Accepting a node", status=1)
    finally:
        node.sh("rm /run/{cuda,cndrv,hip}-trouble")
    assert re.search(r"(?m)^lab +fail ", said)
    assert re.search(rf"lab memory: {GPU}\n +Measured: wrong data", said)
    assert cluster.plugin("clear-fault", "lab", "--all").returncode == 0
    becomes(lambda: cluster.labels()["accelnode.io/health"], "ok")


def test_finding_a_bad_node(runbook, node, cluster):
    title = "Finding a bad node"
    node.sh(f"echo 'NVRM: Xid (PCI:{GPU[:-2]}): 79, GPU has fallen off the bus.' > /dev/kmsg")
    becomes(lambda: condition(cluster), ("True", "RebootRequired"))
    assert re.search(rf"(?m)^lab +failed .*device-fault: {GPU} has a fatal fault", runbook.next(title))
    assert "none differs" in runbook.next(title)
    assert f"error device-fault: {GPU}" in runbook.next(title, status=1)
    runbook.next(title)
    findings = report("doctor", "--host-root", runbook.directory / "lab.tar.gz")["findings"]
    assert [(each["subject"], each["fault"]) for each in findings if each["fault"]] == [(GPU, "xid-79")]


def test_each_alert_has_a_command_that_shows_its_card(runbook):
    title, alerts = "An alert has fired", (REPOSITORY / "packaging/alerts.yaml").read_text()
    rows = re.findall(r"(?m)^\| `(\w+)` \| `kubectl", (REPOSITORY / "docs/runbook.md").read_text())
    assert rows == re.findall(r"alert: (\w+)", alerts)
    runbook.left[title] = list(dict.fromkeys(runbook.left[title]))
    for command in list(runbook.left[title]):
        verb = command.split()[2]
        assert (
            GPU in runbook.next(title, status=int(verb in ("doctor", "status", "top"))) or verb == "outliers"
        )


def test_the_gate_holds_through_the_reboot_that_replaces_a_card(runbook, node, cluster):
    def started():
        """The DaemonSets whose container has run in this boot."""
        tasks, found = node.sh("ctr -n k8s.io tasks list --quiet").split(), set()
        for pod in cluster.get("/api/v1/namespaces/default/pods")["items"]:
            ids = (each.get("containerID", "") for each in pod["status"].get("containerStatuses", ()))
            found |= {pod["metadata"]["labels"]["app"] for each in ids if each.rpartition("/")[2] in tasks}
        return found

    def flags():
        labels = cluster.labels()
        return {labels.get(key) for key in FLAGS}

    # The example's nodeSelector and its init container must each hold a pod back without the other.
    title, example = "Replacing a card", (REPOSITORY / "packaging/examples/wait-for-driver.yaml").read_text()
    for name, other_half in (("by-flag", "initContainers"), ("by-init", "nodeSelector")):
        daemon_set = yaml.safe_load(example.replace("needs-rdma", name))
        daemon_set["spec"]["template"]["spec"] |= {other_half: None, "terminationGracePeriodSeconds": 1}
        cluster.kubectl("create", "-f", "-", stdin=daemon_set)
    becomes(started, {"by-flag", "by-init"})
    runbook.next(title)
    # The hold keeps the driver unloaded after the reboot, until the test releases it.
    assert "on hold" in cluster.plugin("hold", "lab", "mellanox", "--reason=a slow driver; $(reboot)").stdout
    assert flags() == {"false"}

    first = node.boot_id()
    # Pod sandboxes ignore SIGTERM, and systemd would wait 90 s for them.
    node.write("/etc/systemd/system.conf.d/lab.conf", "[Manager]\nDefaultTimeoutStopSec=15s\n")
    node.sh("systemctl daemon-reload; sync; systemctl --no-block reboot")
    becomes(flags, {"true"})
    assert cluster.node()["status"]["nodeInfo"]["bootID"] == first
    soon(lambda: node.boot_id() != first)
    node.sh("mount -t 9p -o trans=virtio share /mnt")
    becomes(lambda: cluster.labels().get("accelnode.io/nvidia.wait"), "false")
    soon(
        lambda: (
            "accelnode wait mellanox" in node.sh("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' || :")
        )
    )
    assert (started(), flags(), "mlx5_ib" in node.modules()) == (set(), {"true"}, False)

    assert cluster.plugin("release", "lab").stdout == "Every driver is released.\n"
    becomes(started, {"by-flag", "by-init"})
    becomes(
        lambda: (cluster.labels().get("accelnode.io/health"), condition(cluster)),
        ("ok", ("False", "NoFault")),
    )
    cluster.kubectl("delete", "daemonsets", "--all")
    assert f"{GPU}: had no fault" in runbook.next(title)
    for _ in list(runbook.left[title]):
        runbook.next(title)
    assert not cluster.is_cordoned()


def test_a_rollout_installs_a_driver_on_the_host(runbook, node, cluster):
    title = "Upgrading a driver"
    node.write("/usr/local/sbin/apt-get", APT_GET)
    node.sh("chmod +x /usr/local/sbin/apt-get")
    for version, variant in DRIVER_VERSIONS.items():
        node.write(f"/opt/variant-{version}", variant)
    before = cluster.node()["metadata"]["resourceVersion"]
    runbook.next(title)
    assert f"lab: done: {NEW} is loaded and verified" in runbook.next(title)
    assert node.sh("cat /sys/module/nvidia/version") == NEW
    assert "1 done." in runbook.next(title)
    assert "Called off 0 of 1" in runbook.next(title)
    soon(node.is_healthy)
    # Neither the new agent nor the reload changed the health label or the condition, even briefly.
    for each in cluster.history("lab", before):
        conditions = {found["type"]: found["status"] for found in each["status"]["conditions"]}
        assert (each["metadata"]["labels"]["accelnode.io/health"], conditions["AcceleratorFault"]) == (
            "ok",
            "False",
        )
    summary = json.loads(cluster.annotations()["accelnode.io/summary"])
    assert {vendor["name"]: vendor.get("driver") for vendor in summary["vendors"]}["nvidia"] == NEW


def test_upgrading_accelnode_and_no_command_was_left_out(runbook):
    runbook.next("Upgrading accelnode")
    assert re.search(rf"(?m)^lab +ok .*nvidia {NEW}.* {__version__}", runbook.next("Upgrading accelnode"))
    assert not any(runbook.left.values())
