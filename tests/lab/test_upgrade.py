"""From the last release to this checkout, under a running pod, with the files that the release has stored."""

import json
import subprocess

import pytest

from tests.lab.machine import ALLOCATABLE, becomes, soon
from tests.lab.prepare import REPOSITORY
from tests.lab.test_telemetry import monitor

RELEASE = "1a4bd037133016b22c8cee64768b7444b8d093c6"
GPU = "nvidia.com/gpu"
# The release has the same dependencies, so its source goes in front of the installed agent's.
DROP_IN = "/run/systemd/system/accelnode.service.d/release.conf"
RELEASED = "PYTHONPATH=/opt/release accelnode"
RUNTIME_FILE = "/etc/containerd/config.toml"


@pytest.fixture
def released(node):
    """The node under the last release's agent, which starts without any stored file."""
    packages = "agent", "modules", "probes"
    archive = subprocess.run(["git", "archive", RELEASE, *packages], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone does not have the last release, {RELEASE}")
    (node.share / "release.tar").write_bytes(archive.stdout)
    node.sh("systemctl stop accelnode; mv /var/lib/accelnode /var/lib/accelnode.kept")
    node.sh(
        f"cp -p {RUNTIME_FILE} /tmp/config.toml; mkdir /opt/release; tar -xC /opt/release -f /mnt/release.tar"
    )
    try:
        node.write(DROP_IN, "[Service]\nEnvironment=PYTHONPATH=/opt/release\n")
        node.sh("rm -rf /run/accelnode/*; systemctl daemon-reload; systemctl start accelnode")
        soon(node.is_healthy)
        assert "health" not in node.status()  # a field that the release did not have
        yield node
    finally:
        node.sh(f"systemctl stop accelnode; rm -rf /opt/release /var/lib/accelnode $(dirname {DROP_IN})")
        node.sh(f"mv /var/lib/accelnode.kept /var/lib/accelnode; mv /tmp/config.toml {RUNTIME_FILE}")
        node.sh("systemctl daemon-reload; systemctl start accelnode")


@pytest.mark.slow
def test_an_upgrade_disturbs_no_pod_and_keeps_all_that_was_stored(released, cluster):
    node = released

    def usage():
        return node.sh("cat /var/log/accelnode/default/upgraded.jsonl").splitlines()

    def cards():
        stored = json.loads(node.sh("cat /var/lib/accelnode/state.json"))["cards"]
        return {address: card.get("id") for address, card in stored.items()}

    def gpu_of(pod):
        (name,) = node.start_pod(pod, {GPU: 1}) & {"nvidia0", "nvidia1"}
        return name

    status = monitor(cluster, "upgraded", speed=1)
    taken = gpu_of("upgraded")
    becomes(lambda: status()["phase"], "Running")
    soon(lambda: "nvidia.com/gpu.memory" in cluster.labels())
    node.sh(f"{RELEASED} snapshot /tmp/released.tar.gz")
    node.sh(f"sed -i 's/^enable_cdi.*/# CDI is off./' {RUNTIME_FILE}")
    without_cdi = node.sh(f"cat {RUNTIME_FILE}")
    node.sh(f"{RELEASED} runtime configure --runtime containerd")
    assert node.sh(f"cat {RUNTIME_FILE}") != without_cdi
    node.sh(f"{RELEASED} hold hygon --reason 'from before the upgrade'")
    ids = {resource: node.registered_ids(resource) for resource in ALLOCATABLE}
    life, known, lines, before = node.life("upgraded"), cards(), soon(usage), cluster.node()["metadata"]

    node.sh(f"rm {DROP_IN}; systemctl daemon-reload; systemctl restart accelnode")
    assert [hold["reason"] for hold in node.status()["holds"]] == ["from before the upgrade"]
    node.sh("accelnode release hygon")
    soon(node.is_healthy)
    becomes(lambda: cluster.labels().get("accelnode.io/health"), "ok")

    assert (node.life("upgraded"), cards()) == (life, known)
    assert {resource: node.registered_ids(resource) for resource in ALLOCATABLE} == ids
    assert before["labels"].keys() <= cluster.labels().keys()
    for each in cluster.history("lab", before["resourceVersion"]):
        assert each["metadata"]["labels"]["accelnode.io/nvidia.wait"] == "false"
    soon(lambda: len(usage()) > len(lines) + 2)
    assert usage()[: len(lines)] == lines
    assert gpu_of("newer") != taken
    snapshot = json.loads(node.sh("accelnode probe --host-root /tmp/released.tar.gz -o json"))
    assert {each["address"] for each in snapshot["devices"]} == {each["address"] for each in node.devices()}
    node.sh("accelnode runtime configure --undo")
    assert node.sh(f"cat {RUNTIME_FILE}") == without_cdi
    assert node.sh("find /var/lib/accelnode -name '*.bad'") == ""
