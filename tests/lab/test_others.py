"""The agent beside a driver container and another device plugin, on the real kernel and kubelet."""

from tests.lab.machine import ALLOCATABLE, becomes, soon

ROOT = "/run/nvidia/driver"
TREE = "/usr/lib/modules/$(uname -r)"


def test_a_driver_container_is_waited_for_and_then_loads_and_reads_from_its_own_root(node):
    node.sh(
        f"""
        cp -a {TREE} /tmp/tree; mkdir -p {ROOT}; mount --bind --make-private / {ROOT}
        mount --bind /tmp/tree {ROOT}{TREE}
        for each in proc sys dev; do mount --bind --make-private /$each {ROOT}/$each; done
        rm {TREE}/updates/nvidia*; depmod; rmmod nvidia_peermem nvidia_uvm nvidia
        """
    )
    try:
        becomes(lambda: node.reason("nvidia.driver"), "installer-at-work")
        becomes(node.allocatable, ALLOCATABLE | {"nvidia.com/gpu": "0"})
        assert "nvidia" not in node.modules()
        node.write("/run/nvidia/validations/.driver-ctr-ready", "")
        soon(node.is_healthy)
        assert f"nvml {ROOT} /usr/lib64/" in node.sh("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '")
    finally:
        node.use_variant("good")
        node.sh(f"umount --lazy {ROOT}; rmdir {ROOT}; rm -r /run/nvidia/validations /tmp/tree")


def test_taking_over_from_another_plugin_leaves_its_pod_the_card(node, cluster):
    one_card = ALLOCATABLE | {"cambricon.com/mlu": "1"}
    node.sh("systemctl stop accelnode")
    node.start_other_plugin("cambricon.com/mlu", "/dev/cambricon_dev1")
    try:
        becomes(lambda: node.allocatable()["cambricon.com/mlu"], "1")
        assert "cambricon_dev1" in node.start_pod("theirs", {"cambricon.com/mlu": 1})
        node.sh("systemctl start accelnode")
        becomes(lambda: node.reason("cambricon.device-plugin"), "other-plugin")
        becomes(node.allocatable, one_card)
    finally:
        node.sh("systemctl stop other-plugin")
    becomes(lambda: node.reason("cambricon.device-plugin"), "withholding")
    becomes(node.allocatable, one_card)
    cluster.kubectl("delete", "pod", "theirs")
    becomes(node.allocatable, ALLOCATABLE)
