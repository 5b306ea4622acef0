"""A pool of virtual functions, which the real kernel makes from the NIC's SR-IOV capability."""

import pytest

from tests.lab.machine import ALLOCATABLE, becomes, soon

POOL, VARIABLE = "example.com/ib_vf", "PCIDEVICE_EXAMPLE_COM_IB_VF"
NIC, OTHER_NIC = "0001:04:00.0", "0002:04:00.0"
PCI = "/sys/bus/pci/devices"
CONFIGURED = "feature.node.kubernetes.io/network-sriov.configured"


def set_count(node, nic, count):
    node.sh(f"echo {count} > {PCI}/{nic}/sriov_numvfs")


def wait_for_pool(node, count):
    """Compares the ids too, because the pool could have the right count only in passing."""
    addresses = set(node.sh(f"realpath {PCI}/{NIC}/virtfn* | xargs basename -a").split())
    assert len(addresses) == count
    soon(lambda: addresses <= {each["address"] for each in node.devices() if each["deviceNodes"]})
    becomes(node.allocatable, ALLOCATABLE | {POOL: str(count)})
    becomes(lambda: node.registered_ids(POOL), addresses)
    return addresses


@pytest.fixture
def pool(node):
    """A pool of the first NIC's virtual functions. Neither NIC has any yet."""
    sriov = {"resourceName": POOL, "selectors": {"pfNames": ["ib1f0"]}}
    node.configure(labels={"graceSeconds": 0}, rdma={"sriov": [sriov]})
    yield
    for nic in (NIC, OTHER_NIC):
        set_count(node, nic, 0)
        node.sh(f"echo change > {PCI}/{nic}/uevent")  # or the label waits for the next poll
    becomes(lambda: CONFIGURED in node.cluster.labels(), False)


def test_sriov_pods_get_a_virtual_function_each_and_the_pool_follows_numvfs(node, cluster, pool):
    set_count(node, OTHER_NIC, 1)
    set_count(node, NIC, 2)
    addresses = wait_for_pool(node, 2)
    becomes(lambda: cluster.labels().get(CONFIGURED), "true")
    assert cluster.labels()["accelnode.io/mellanox.count"] == "2"

    given = set()
    for nodes, variables in node.try_nodes({POOL: 1}, {POOL: 1}):
        assert nodes == {node.uverbs(variables[VARIABLE]), "/dev/infiniband/rdma_cm"}
        given.add(variables[VARIABLE])
    assert given == addresses
    cluster.kubectl("delete", "pods", "--all")

    assert "Device or resource busy" in node.attempt(f"echo 4 > {PCI}/{NIC}/sriov_numvfs")[2]
    for count in (4, 1):
        set_count(node, NIC, 0)
        set_count(node, NIC, count)
        wait_for_pool(node, count)

    # The function's RDMA device is a new one. The shared pool takes no virtual function.
    (own, variables), (shared, _) = node.try_nodes({POOL: 1}, {"rdma/rdma_shared_device_a": 1})
    assert variables[VARIABLE] == "0001:04:00.2"
    assert own == {node.uverbs("0001:04:00.2"), "/dev/infiniband/rdma_cm"}
    assert shared == {node.uverbs(NIC), node.uverbs(OTHER_NIC), "/dev/infiniband/rdma_cm"}

    set_count(node, NIC, 0)
    soon(lambda: node.is_healthy() and not node.status()["findings"])
    assert not [address for address in addresses if address in node.sh("cat /var/lib/accelnode/state.json")]
