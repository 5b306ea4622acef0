"""Holds and reloads, on the real kernel and kubelet."""

from contextlib import contextmanager

import pytest

from agent.persistence.memory import RELOAD_STEPS
from tests.lab.machine import ALLOCATABLE, becomes, soon
from tests.lab.prepare import DRIVER_VERSIONS

OLD, NEW = DRIVER_VERSIONS
LIBRARIES = "/usr/lib64/libnvidia-ml.so", "/usr/lib64/libcuda.so"
STEPS = tuple(step for step in RELOAD_STEPS if step != "install")  # it needs an installCommand
STATUS = "accelnode.io/reload-status"


def install(node, version):
    """Replaces the driver's files while the old driver stays loaded, as a package upgrade does."""
    node.use_variant(DRIVER_VERSIONS[version])
    for library in LIBRARIES:
        node.sh(f"mv {library}.5* {library}.{version}; ln -sfr {library}.{version} {library}.1")


def loaded(node):
    return node.sh("cat /sys/module/nvidia/version")


@contextmanager
def killed_at_every_step(node):
    """Yields a function that lists the steps at which the agent has been killed so far."""
    node.write("/etc/default/accelnode", "PYTHONPATH=/opt/lab/killer\n")
    try:
        node.sh(": > /run/lab-kills; systemctl restart accelnode")
        yield lambda: tuple(node.sh("cat /run/lab-kills").split())
    finally:
        node.sh("rm /etc/default/accelnode; systemctl restart accelnode")


@pytest.mark.slow
def test_a_driver_is_upgraded_under_a_pod_and_goes_back_with_a_kill_at_every_step(node, cluster):
    def fabric_manager():
        return node.sh("systemctl show -P MainPID nvidia-fabricmanager")

    node.create_pod("bystander", {}, "true")
    node.start_pod("user", {"nvidia.com/gpu": 1}, "exec 3</dev/nvidiactl")
    bystander, service = node.life("bystander"), fabric_manager()
    install(node, NEW)
    becomes(lambda: cluster.labels()["accelnode.io/nvidia.reload-pending"], "true")

    status, output, _ = node.attempt("accelnode reload nvidia --dry-run")
    assert (status, output.splitlines()[0]) == (1, f"nvidia: {OLD} -> {NEW}")
    assert "no controller would recreate the pod default/user" in output
    assert node.sh("accelnode reload nvidia --force").endswith(f"done: {NEW} is loaded and verified")
    assert (loaded(node), node.pods(), cluster.is_cordoned()) == (NEW, ["bystander"], False)
    assert fabric_manager() not in (service, "0")
    assert {f"driver={NEW}", f"libnvidia-ml.so.{NEW}"} <= node.start_pod(
        "user", {"nvidia.com/gpu": 1}, "exec 3</dev/nvidiactl; nvidia-smi; ls /usr/lib64"
    )

    install(node, OLD)
    node.configure(maintenance={"force": True}, metrics={"enabled": False})  # workers slow every restart
    with killed_at_every_step(node) as kills:
        cluster.annotate("lab", "accelnode.io/reload.nvidia=back")
        for count in range(1, len(STEPS) + 1):  # one wait, and so one timeout, per restart
            becomes(lambda count=count: kills()[:count], STEPS[:count])
        becomes(
            lambda: cluster.annotations()[f"{STATUS}.nvidia"], f"back: done: {OLD} is loaded and verified"
        )
    assert (loaded(node), node.pods(), cluster.is_cordoned()) == (OLD, ["bystander"], False)
    assert (fabric_manager() != "0", node.life("bystander")) == (True, bystander)
    assert cluster.kubectl("get", "leases", "--namespace=accelnode", "--output=name") == ""
    cluster.annotate("lab", "accelnode.io/reload.nvidia-")
    becomes(lambda: cluster.labels()["accelnode.io/nvidia.wait"], "false")


@pytest.mark.slow
def test_a_disruption_budget_blocks_a_reload_and_an_administrators_cordon_stays(node, cluster):
    node.start_pod("guarded", {"cambricon.com/mlu": 1})
    guarded, module = node.life("guarded"), node.sh("stat -c %i /sys/module/cambricon_drv")
    cluster.kubectl("create", "pdb", "guard", "--selector=name=guarded", "--min-available=1")
    try:
        status, output, _ = node.attempt("accelnode reload cambricon --force --timeout 15s")
    finally:
        cluster.kubectl("delete", "pdb", "guard")
    assert status == 1
    assert "default/guarded cannot be evicted" in output
    assert "disruption budget" in output
    assert (node.life("guarded"), cluster.is_cordoned()) == (guarded, False)
    assert node.sh("stat -c %i /sys/module/cambricon_drv") == module
    becomes(node.allocatable, ALLOCATABLE)

    cluster.kubectl("cordon", "lab")
    try:
        node.sh("accelnode reload cambricon --force")
        assert node.sh("stat -c %i /sys/module/cambricon_drv") != module
        assert (node.pods(), cluster.is_cordoned()) == ([], True)
    finally:
        cluster.kubectl("uncordon", "lab")


@pytest.mark.parametrize(
    ("vendor", "obstacle", "removal", "objection"),
    [
        (
            *("cambricon", "systemd-run --unit job sh -c 'exec sleep 999 </dev/cambricon_dev0'"),
            *("systemctl stop job", "job.service"),
        ),
        (
            "mellanox",
            "ip link add up0 type bond; ip link set ib1f0 master up0; ip link set up0 up; "
            "ip route add default dev up0 metric 9",
            *("ip link delete up0", "ib1f0 (0001:04:00.0) carries the default route, as part of up0"),
        ),
    ],
    ids=["a host process", "a bond"],
)
def test_a_reload_is_refused_before_anything_changes(node, cluster, vendor, obstacle, removal, objection):
    node.sh(obstacle)
    try:
        status, output, errors = node.attempt(f"accelnode reload {vendor}")
    finally:
        node.sh(removal)
    assert (status, errors) == (1, "Nothing was changed.\n")
    assert objection in output
    assert (node.is_healthy(), cluster.is_cordoned()) == (True, False)


@pytest.mark.slow
def test_the_rdma_stack_is_reloaded_with_no_agent_running(node):
    module = node.sh("systemctl stop accelnode; stat -c %i /sys/module/mlx5_core")
    assert "done: 24.10-1.1.4 is loaded and verified" in node.sh("accelnode reload mellanox")
    assert node.sh("stat -c %i /sys/module/mlx5_core") != module
    assert {"nvidia_peermem", "cambricon_peermem"} <= node.modules()


def test_a_hold_frees_the_driver_and_outlasts_a_restart(node):
    node.sh("accelnode hold nvidia --reason 'new firmware'; rmmod nvidia_peermem nvidia_uvm nvidia")
    node.sh("systemctl restart accelnode")
    assert [(hold["vendor"], hold["reason"]) for hold in node.status()["holds"]] == [
        ("nvidia", "new firmware")
    ]
    assert (node.reason("nvidia.driver"), "nvidia" in node.modules()) == ("held", False)
    assert node.sh("accelnode release nvidia") == "nvidia is released."
    soon(node.is_healthy)


def test_opting_out_withdraws_a_resource_and_unloads_nothing(node, cluster):
    labels = "accelnode.io/deploy.hygon", "moffett.ai/spu.deploy.device-plugin"
    cluster.kubectl("label", "node", "lab", *(f"{key}=false" for key in labels))
    try:
        becomes(node.allocatable, ALLOCATABLE | {"hygon.com/dcu": "0", "moffett.ai/spu": "0"})
        assert {"hycu", "unnamed"} <= node.modules()
        cluster.kubectl("label", "node", "lab", "--overwrite", *(f"{key}=true" for key in labels))
        soon(node.is_healthy)
    finally:
        cluster.kubectl("label", "node", "lab", *(f"{key}-" for key in labels))
