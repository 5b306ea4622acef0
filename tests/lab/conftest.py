import ctypes
import secrets
import subprocess
from types import SimpleNamespace

import pytest

from tests.lab.control_plane import ControlPlane
from tests.lab.machine import Guest, soon
from tests.lab.prepare import CURRENT
from tests.support.waiting import becomes

CLONE_NEWNET = 0x40000000
# Two labs run side by side, each with a guest of its own. These files make about half of the time.
# Only the first logs faults, which an agent that starts without its state would find again.
SECOND_LAB = {
    *("test_chart_rendering", "test_claim_protocol", "test_cluster", "test_dashboard", "test_hami_protocol"),
    *(
        "test_allocation",
        "test_chart",
        "test_check",
        "test_dra",
        "test_layouts",
        "test_old_cluster",
        "test_packages",
        "test_runbook",
        "test_runtime",
        "test_soak",
        "test_spare_cards",
        "test_sriov",
        "test_rollout_leases",
        "test_upgrade",
    ),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Those without the usual guest, the cold node, the rest, those that replace the agent, and the soak."""
    items.sort(
        key=lambda item: (
            item.path.stem == "test_soak",
            "guest" in item.fixturenames,
            "agentless" in item.fixturenames,
            item.path.stem != "test_node",
        )
    )
    for item in items:
        item.add_marker(pytest.mark.xdist_group("second" if item.path.stem in SECOND_LAB else "first"))


@pytest.fixture(scope="session")
def loopback():
    """Moves this process to a network namespace that has nothing else."""
    if not (CURRENT / "guest/disk").exists():
        pytest.skip("the lab has not been built: use `make test-lab`")
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        pytest.skip("only root can give the lab a network namespace of its own")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@pytest.fixture(scope="session")
def cluster(loopback, tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("cluster"))
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()


@pytest.fixture(scope="session")
def guest(cluster, tmp_path_factory):
    guest = Guest(tmp_path_factory.mktemp("guest"), cluster)
    try:
        guest.join()
        yield guest
    finally:
        guest.stop()


@pytest.fixture
def node(guest):
    """The node with its agent under systemd, healthy, and put back that way afterwards."""
    soon(guest.is_healthy)
    yield guest
    print(guest.sh("journalctl -u accelnode -n 40 --no-pager; dmesg | tail -n 15"))
    guest.cluster.kubectl("delete", "pods", "--all")
    guest.configure()
    guest.sh("rm -rf /etc/modprobe.d/lab.conf /run/bootloader-* /run/mellanox /etc/default/accelnode")
    if guest.attempt("diff -r /opt/variants/good /lib/modules/$(uname -r)/updates")[0]:
        guest.sh("rm /lib/modules/$(uname -r)/updates/*")
        guest.use_variant("good")
    guest.sh("systemctl start accelnode")
    guest.forgive()


@pytest.fixture(scope="module")
def agentless(guest):
    """The node without its agent under systemd."""
    soon(guest.is_healthy)
    guest.sh("systemctl stop accelnode; mv /var/lib/accelnode /var/lib/accelnode.kept")
    try:
        guest.sh("rm -rf /run/accelnode/*")
        yield guest
    finally:
        guest.sh("rm -rf /var/lib/accelnode; mv /var/lib/accelnode.kept /var/lib/accelnode")
        guest.sh("systemctl start accelnode")
        guest.forgive()


@pytest.fixture
def world(cluster, host, agent, tmp_path):
    """An agent outside the guest, on a snapshot, with a made-up Node."""
    host.add_nic()
    host.add_gpu()
    host.load("nvidia_peermem")
    name = f"node-{secrets.token_hex(4)}"
    (tmp_path / "kubeconfig").write_text(cluster.kubeconfig("accelnode"))
    access = "--node-name", name, "--kubeconfig", tmp_path / "kubeconfig"

    def create(labels=None, taints=()):
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels or {}}}
        taints = [{"key": key, "effect": "NoSchedule"} for key in taints]
        cluster.kubectl(
            "create", "-f", "-", "--field-manager=kubectl", stdin=node | {"spec": {"taints": taints}}
        )

    def start(config="", *options):
        agent.start(*access, *options, config=config)

    def label(manager, *labels):
        cluster.kubectl("label", "node", name, "--overwrite", f"--field-manager={manager}", *labels)

    def reaches(key, value):
        becomes(lambda: cluster.labels(name).get(key), value, 90, 0.2)

    yield SimpleNamespace(
        name=name, agent=agent, access=access, create=create, start=start, label=label, reaches=reaches
    )
    agent.stop()
    cluster.kubectl("delete", "node", name, "--ignore-not-found")
