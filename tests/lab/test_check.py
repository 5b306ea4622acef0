"""`accelnode check` with the real libibverbs and kernel, over Soft-RoCE. The cards' memory is the host's."""

import json

import pytest

from tests.lab.machine import ALLOCATABLE, becomes, soon
from tests.support.agent import samples

GPU, OTHER_GPU, MLU, DCU = "0001:03:00.0", "0002:03:00.0", "0001:05:00.0", "0001:06:00.0"
CHECK = {"rdmaDevice": "rxe0", "timeoutSeconds": 240}
LABEL = "accelnode.io/nvidia.gpudirect"


@pytest.fixture(scope="module")
def rxe(guest):
    soon(guest.is_healthy)
    guest.sh(
        """modprobe dummy numdummies=0; modprobe rdma_rxe; ip link add soft0 mtu 9000 type dummy
        ip address add 192.0.2.1/32 dev soft0; ip link set soft0 up
        rdma link add rxe0 type rxe netdev soft0"""
    )
    yield
    guest.sh("rdma link delete rxe0; ip link delete soft0; rmmod rdma_rxe dummy")


@pytest.fixture
def node(node, rxe):
    node.configure(check=CHECK)
    node.sh("systemctl kill --kill-whom=main --signal=HUP accelnode")
    yield node
    node.sh("rm -f /run/{cuda,cndrv,hip}-trouble")
    node.tell("/clear-fault", address=[each["address"] for each in node.devices()])
    becomes(lambda: node.cluster.labels().get(LABEL), "peermem")


def check(node, *arguments):
    """The results by subject and name. Rates are left out, since emulation makes them meaningless."""
    status, output, progress = node.attempt(f"accelnode check {' '.join(arguments)} -o json")
    print(progress)
    rows = json.loads(output)["checks"]
    assert status == any(each["result"] == "fail" for each in rows), progress
    assert all(min(each["bytesPerSecond"].values()) > 0 for each in rows if "bytesPerSecond" in each)
    return {(each["subject"], each["name"]): each for each in rows if "bytesPerSecond" not in each}


def moved(found, card):
    return found[f"{card} to rxe0", "rdma-peermem"]


def paths(node):
    return {each["accelerator"]: (each["verdict"], each["basis"]) for each in node.status()["gpudirect"]}


def test_soft_roce_carries_real_data_and_blames_each_failure_on_its_own_card(node, cluster):
    node.write("/run/cuda-trouble", f"misdirected@{OTHER_GPU}")
    node.write("/run/cndrv-trouble", "unpinnable")
    found = check(node, GPU, OTHER_GPU, MLU, DCU)
    assert {key for key, each in found.items() if each["result"] == "fail"} == {
        (f"{card} to rxe0", "rdma-peermem") for card in (OTHER_GPU, MLU)
    }
    assert "bytes written by RDMA differ" in moved(found, OTHER_GPU)["measured"]
    assert moved(found, MLU)["measured"] == "ibv_reg_mr_iova2: Bad address"
    passed = [found["rxe0", "rdma-control"], moved(found, GPU), moved(found, DCU), found[GPU, "peer-copy"]]
    assert [each["result"] for each in passed] == ["pass"] * 4
    assert found[f"{GPU} to rxe0", "rdma-dmabuf"]["result"] == "skipped"  # Soft-RoCE lacks DMA-BUF

    verdicts = paths(node)
    assert [verdicts[card] for card in (GPU, OTHER_GPU, DCU, "0002:06:00.0")] == [
        *(("peermem", "proven"), ("broken", "proven"), ("builtin", "proven"), ("builtin", "inferred"))
    ]
    assert node.status()["labels"][LABEL] == "none"  # at once, with no grace period
    becomes(lambda: cluster.labels()[LABEL], "none")
    assert samples(node.get("/metrics"))[f"accelnode_gpudirect_proven{{address={GPU},vendor=nvidia}}"] == 1

    node.write("/run/cuda-trouble", "")
    assert moved(check(node, OTHER_GPU), OTHER_GPU)["result"] == "pass"
    becomes(lambda: cluster.labels()[LABEL], "peermem")
    summary = soon(
        lambda: '"proven":true' in (text := cluster.annotations()["accelnode.io/summary"]) and text
    )
    assert [each["name"] for each in json.loads(summary)["vendors"] if each.get("proven")] == ["nvidia"]


@pytest.mark.slow
def test_soft_roce_check_leaves_busy_cards_alone_and_gives_its_own_back_when_killed(node, cluster):
    node.start_pod("busy", {"nvidia.com/gpu": 1}, "true")
    busy = soon(lambda: [each["address"] for each in node.devices() if each["pods"]])[0]
    (idle,) = {GPU, OTHER_GPU} - {busy}
    labels, events = cluster.labels(), len(cluster.events())
    node.write("/run/cuda-trouble", "stuck=1")
    nic = next(name for each in node.devices() for name in each["rdmaDevices"])
    node.sh(f"systemd-run --unit check accelnode check nvidia --rdma-device {nic}")
    try:
        becomes(node.allocatable, ALLOCATABLE | {"nvidia.com/gpu": "1", "rdma/rdma_shared_device_a": "0"})
        soon(lambda: f"{idle}: context: pass" in node.sh("journalctl -u check"))
        assert "another check is running" in node.attempt("accelnode check")[2]
        assert (cluster.labels(), cluster.condition()["status"], len(cluster.events())) == (
            labels,
            "True",
            events,
        )
    finally:
        node.sh("systemctl kill --kill-whom=main --signal=KILL check")
    becomes(node.allocatable, ALLOCATABLE)
    soon(lambda: node.attempt("grep -ls 'probes.exercise.worke[r]' /proc/[0-9]*/cmdline")[1] == "")

    (mlu,) = (each["deviceNodes"][0] for each in node.devices() if each["address"] == MLU)
    node.sh(f"systemctl reset-failed check; systemd-run --unit user sh -c 'exec sleep 999 3<{mlu}'")
    try:
        found = check(node, "nvidia", MLU, "--timeout 30")
    finally:
        node.sh("systemctl stop user")
    assert found[busy, "context"]["evidence"] == "it is given to default/busy"
    assert "of user.service) has it open" in found[MLU, "context"]["evidence"]
    assert found[idle, "memory"]["measured"] == "it hung: there was no answer in 30 s"
    assert node.status()["health"] == "failed"


def test_soft_roce_from_a_pod_that_was_given_a_shared_pool(node):
    node.configure(rdma={"pools": [{"resourceName": "rdma/soft", "selectors": {"rdmaDevices": ["rxe0"]}}]})
    becomes(node.allocatable, ALLOCATABLE | {"rdma/rdma_shared_device_a": "0", "rdma/soft": "63"})
    # The programs are the host's. The device nodes are only those that the pool gives.
    mounts = {"programs": "/usr", "providers": "/etc/libibverbs.d"}
    pingpong = "ibv_rc_pingpong --ib-dev=rxe0 --gid-idx=1 --iters=100 --size=16384 --chk"
    node.create_pod(
        "pingpong",
        {"rdma/soft": 1},
        f"ls /dev/infiniband; {pingpong} & until {pingpong} 127.0.0.1; do sleep 1; done; wait $!",
        main={
            "volumeMounts": [{"name": n, "mountPath": path, "readOnly": True} for n, path in mounts.items()]
        },
        volumes=[{"name": name, "hostPath": {"path": path}} for name, path in mounts.items()],
    )
    said = node.pod_log("pingpong")
    (verbs,) = node.sh("grep -l rxe0 /sys/class/infiniband_verbs/*/ibdev | cut -d / -f 5").split()
    assert said.split()[:2] == ["rdma_cm", verbs]
    assert (said.count("3276800 bytes in"), "invalid data" in said) == (2, False)


def test_soft_roce_check_runs_by_itself_before_the_taint_goes_and_after_a_reload(node, cluster):
    def tainted():
        return any(
            each["key"] == "accelnode.io/starting" for each in cluster.node()["spec"].get("taints", ())
        )

    def tested():
        page = samples(node.get("/metrics"))
        return page.get(f"accelnode_check_timestamp_seconds{{subject={MLU} to rxe0}}", 0)

    idle = {name: {"enabled": False} for name in ("nvidia", "hygon")}
    one_card = {"cambricon": {"exclude": ["0002:05:00.0"]}}
    node.write("/run/cndrv-trouble", "hang corrupt")
    node.configure(check=CHECK | {"automatic": True}, vendors=idle | one_card)
    becomes(lambda: node.allocatable()["cambricon.com/mlu"], "0")
    cluster.kubectl("taint", "node", "lab", "accelnode.io/starting:NoSchedule")
    soon(lambda: "checking the cards of cambricon" in node.sh("journalctl -u accelnode -n 20"))
    assert (cluster.condition()["status"], tainted()) == ("True", True)
    node.write("/run/cndrv-trouble", "corrupt")
    becomes(lambda: node.allocatable()["cambricon.com/mlu"], "1")
    assert (node.status()["health"], tainted()) == ("failed", True)

    before = tested()
    node.write("/run/cndrv-trouble", "")
    assert "done:" in node.sh("accelnode reload cambricon")
    becomes(tainted, False)
    assert (tested() > before, paths(node)[MLU]) == (True, ("peermem", "proven"))
