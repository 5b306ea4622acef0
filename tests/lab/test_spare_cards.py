"""Cards of further vendors, plugged into the running node and followed from the bus to a pod."""

from contextlib import contextmanager

import pytest

from tests.lab.machine import ALLOCATABLE, becomes, soon

MI300X, ASCENDS, PENSANDO = "0003:10:00.0", ("0003:11:00.0", "0003:12:00.0"), "0003:13:00.0"
MELLANOX = "0001:04:00.0", "0002:04:00.0"
ASCEND_MODULES = (
    "drv_devmng_host",
    "drv_davinci_intf_host",
    "drv_devmm_host",
    "drv_pcie_hdc_host",
    "drv_pcie_host",
)
ASCEND_DRIVER = "/usr/local/Ascend/driver"
POOL = "example.com/fabric"
RDMA_CM = "/dev/infiniband/rdma_cm"


@contextmanager
def plugged(node, addresses, modules):
    """Afterwards the cards are gone and forgotten, and `modules` are removed in their order."""
    assert not node.modules() & set(modules)
    labels = node.cluster.labels()
    node.sh(f"python3 -IS /opt/lab/bus.py plug {' '.join(addresses)}")
    try:
        yield
    finally:
        node.cluster.kubectl("delete", "pods", "--all")
        node.sh(f"python3 -IS /opt/lab/bus.py pull {' '.join(addresses)}")
        soon(lambda: not any(each["address"] in addresses for each in node.devices()))
        node.tell("/clear-fault", address=addresses, missing=addresses)
        node.unload(*modules)
        becomes(lambda: node.cluster.labels().keys() - labels.keys(), set())


def has_labels(cluster, expected):
    becomes(lambda: {key: value for key, value in cluster.labels().items() if key in expected}, expected)


def test_an_amd_card_goes_from_the_bus_to_pods_that_get_a_partition_each(node, cluster):
    # As on a real host, only one driver can have /dev/kfd.
    node.configure(labels={"graceSeconds": 0}, vendors={"hygon": {"enabled": False}})
    becomes(node.allocatable, ALLOCATABLE | {"hygon.com/dcu": "0"})
    node.unload("hycu")
    with plugged(node, [MI300X], ["amdgpu"]):
        becomes(node.allocatable, ALLOCATABLE | {"hygon.com/dcu": "0", "amd.com/gpu": "2"})
        assert node.reason("amd.driver") == "verified"
        assert node.registered_ids("amd.com/gpu") == {MI300X, "amdgpu_xcp_0"}  # no unused xcp device
        has_labels(
            cluster,
            {
                "accelnode.io/amd.wait": "false",
                "accelnode.io/amd.count": "1",
                "accelnode.io/amd.driver-version": "6.12.12",
                "amd.com/gpu.device-id": "74a1",
                "amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM",
                "amd.com/gpu.compute-memory-partition": "dpx_nps1",
            },
        )
        pods = node.try_nodes({"amd.com/gpu": 1}, {"amd.com/gpu": 1})
        assert sorted(sorted(nodes) for nodes, _ in pods) == [
            ["/dev/dri/card1", "/dev/dri/renderD128", "/dev/kfd"],
            ["/dev/dri/card2", "/dev/dri/renderD129", "/dev/kfd"],
        ]


@pytest.fixture
def ascend_package(node):
    """The driver's files. The first card on the bus has the number 1, for DCMI as for the kernel."""
    chips = (f"{card} 0 {card} {1 - card} {at} d802 3000 910B2 65536\n" for card, at in enumerate(ASCENDS))
    node.write("/usr/local/Ascend/chips", "".join(chips))
    node.write(f"{ASCEND_DRIVER}/version.info", "Version=25.5.1\n")
    node.sh(f"install -D -t {ASCEND_DRIVER}/lib64/driver /usr/share/lab/libdcmi.so")
    yield
    node.sh("rm -r /usr/local/Ascend")


def test_an_ascend_card_goes_from_the_bus_to_a_pod_by_the_drivers_own_number(node, cluster, ascend_package):
    resource = "huawei.com/Ascend910"
    node.configure(labels={"graceSeconds": 0})
    with plugged(node, ASCENDS, ASCEND_MODULES):
        becomes(node.allocatable, ALLOCATABLE | {resource: "2"})
        soon(lambda: node.modules() >= set(ASCEND_MODULES))
        assert node.reason("ascend.driver") == "verified"
        assert node.registered_ids(resource) == {"Ascend910-0", "Ascend910-1"}
        has_labels(
            cluster,
            {
                "accelnode.io/ascend.wait": "false",
                "accelnode.io/ascend.count": "2",
                "accelnode.io/ascend.driver-version": "25.5.1",
                "accelerator": "huawei-Ascend910",
                "node.kubernetes.io/npu.chip.name": "910B2",
                "mind-cluster/npu-chip-memory": "64G",
            },
        )

        node.configure(labels={"graceSeconds": 0}, vendors={"ascend": {"exclude": [ASCENDS[1]]}})
        becomes(node.allocatable, ALLOCATABLE | {resource: "1"})
        ((nodes, variables),) = node.try_nodes({resource: 1})
        assert nodes == {"/dev/davinci1", "/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc"}
        assert variables["ASCEND_VISIBLE_DEVICES"] == "1"
        files = f"{ASCEND_DRIVER}/lib64/driver/libdcmi.so", f"{ASCEND_DRIVER}/version.info"
        (pod,) = node.pods()
        assert tuple(cluster.kubectl("exec", pod, "--", "ls", *files).split()) == files


def test_mellanox_and_pensando_share_a_pool_and_either_is_held_without_the_other(node, cluster):
    def wait_for_nics(addresses):
        def working():
            nics = (each for each in node.devices() if each["role"] == "nic" and each["deviceNodes"])
            return {each["address"]: each["state"] for each in nics}

        becomes(working, dict.fromkeys(addresses, "ready"))
        becomes(lambda: node.allocatable().get(POOL), "8")

    def pool_nodes():
        ((nodes, _),) = node.try_nodes({POOL: 1})
        return nodes

    def peer_modules():
        return node.sh("cd /sys/module; stat -c %i nvidia_peermem cambricon_peermem")

    node.configure(labels={"graceSeconds": 0}, rdma={"pools": [{"resourceName": POOL, "replicas": 8}]})
    with plugged(node, [PENSANDO], ["ionic_rdma", "ionic"]):
        has_labels(cluster, {"accelnode.io/pensando.wait": "false", "accelnode.io/mellanox.wait": "false"})
        wait_for_nics([*MELLANOX, PENSANDO])
        assert pool_nodes() == {*map(node.uverbs, (*MELLANOX, PENSANDO)), RDMA_CM}
        loaded = peer_modules()

        with node.held("pensando"):
            node.unload("ionic_rdma", "ionic")
            wait_for_nics(MELLANOX)
            assert pool_nodes() == {*map(node.uverbs, MELLANOX), RDMA_CM}
            assert (node.reason("pensando.driver"), node.reason("mellanox.driver")) == ("held", "verified")
            assert (node.reason("nvidia.peermem"), peer_modules()) == ("loaded", loaded)
            assert "ionic" not in node.modules()
        becomes(lambda: node.reason("pensando.driver"), "verified")

        # Here Mellanox's modules export the peer-memory API, so loading a peermem module would reload them.
        stack = "nvidia_peermem", "cambricon_peermem", "mlx5_ib", "mlx5_core"
        with node.held("mellanox"):
            node.unload(*stack)
            wait_for_nics([PENSANDO])
            assert pool_nodes() == {node.uverbs(PENSANDO), RDMA_CM}
            assert (node.reason("pensando.driver"), node.reason("mellanox.driver")) == ("verified", "held")
            assert node.reason("nvidia.peermem") == node.reason("cambricon.peermem") == "held"
            assert (node.allocatable()["nvidia.com/gpu"], node.modules() & set(stack)) == ("2", set())
        becomes(
            lambda: (node.reason("nvidia.peermem"), node.reason("cambricon.peermem")), ("loaded", "loaded")
        )
