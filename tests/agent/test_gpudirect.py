"""GPUDirect RDMA is promised only where both cards, the platform and the path allow it."""

import tarfile

import pytest
from msgspec.structs import replace

from agent.reporting.documents import labels_json
from probes.slow_reads import Silence
from tests.support import paired
from tests.support.agent import accelnode, report
from tests.support.paired import GPU, NIC, PORT, SWITCH, TO_GPU, TO_NIC, acs, sysfs
from tests.support.platforms import (
    ARM,
    B300,
    CARD_UUID,
    DATA_DIRECT,
    ITS_NIC,
    POWER,
    PROMPT,
    TO_B300,
    alarms,
    ats,
    bridges,
    gb300,
    gpu,
    in_vm,
    inbox_stack,
    iommu_group,
    other_nic,
)

ABOVE_GPU = [PORT, SWITCH, TO_GPU]
GPU_PATH = f"/sys/devices/pci0000:00/{PORT}/{SWITCH}/{TO_GPU}/{GPU}"


@pytest.fixture
def healthy(host):
    return paired.build(host)


def outcome(host, **situation):
    """Returns doctor's verdicts, the label and the alarms, after checking that the other outputs agree."""
    state = host.decide(PROMPT + "allocation: {mode: dra}", **situation).state
    verdicts, label = [path.verdict for path in state.diagnosis.paths], state.vendor("nvidia")[1].gpudirect
    found = labels_json(state)
    assert found.get("accelnode.io/gpudirect") == found.get("accelnode.io/nvidia.gpudirect") == label
    devices = (each for each in state.claimable.values() if each.attributes["role"] == "accelerator")
    assert [each.attributes["gpudirect"] for each in devices] == verdicts
    return " ".join(verdicts), label, alarms(state)


@pytest.mark.parametrize(
    ("device_id", "model", "verdict", "label"),
    [
        ("2204", "NVIDIA GeForce RTX 3090", "none", "none"),
        ("2b8c", None, "none", "none"),  # an RTX 5090 D v2
        ("2717", None, "none", "none"),  # an RTX 4090 Laptop GPU
        ("1b06", None, "none", "none"),  # a GTX 1080 Ti
        ("1005", "GeForce GTX TITAN", "none", "none"),
        ("1d81", "NVIDIA TITAN V", "none", "none"),
        ("20c2", "NVIDIA CMP 170HX", "none", "none"),
        ("2e12", None, "none", "none"),  # a GB10
        ("2b00", "NVIDIA Thor", "none", "none"),
        ("2236", "NVIDIA A10-24Q", "unknown", None),
        ("20b5", "GRID A100D-1-10C", "unknown", None),
        ("25ba", "NVIDIA RTX A2000 8GB Laptop GPU", "unknown", None),
        ("2236", "NVIDIA A10", "peermem", "peermem"),
        ("232c", "NVIDIA H20-3e", "peermem", "peermem"),
        ("26b1", "NVIDIA RTX 6000 Ada Generation", "peermem", "peermem"),
        ("2bb5", None, "peermem", "peermem"),  # an RTX PRO 6000
        ("1db6", "Tesla V100-PCIE-32GB", "peermem", "peermem"),
    ],
)
def test_loaded_peer_memory_proves_nothing_of_the_gpu(healthy, device_id, model, verdict, label):
    gpu(healthy, GPU, 0, device_id, model, above=ABOVE_GPU)
    assert outcome(healthy) == (verdict, label, [])


@pytest.mark.parametrize(
    ("device_id", "model", "verdict", "label"),
    [("2e12", "NVIDIA GB10", "none", "none"), ("2236", "NVIDIA A10-24Q", "unknown", None)],
)
@pytest.mark.parametrize("open_module", [True, False])
def test_nothing_is_demanded_for_a_gpu_that_may_lack_gpudirect(
    healthy, device_id, model, verdict, label, open_module
):
    gpu(healthy, GPU, 0, device_id, model, above=ABOVE_GPU)
    inbox_stack(healthy, open_module=open_module)
    acs(healthy, TO_NIC, 0x1D)
    healthy.write(sysfs(NIC, "infiniband/mlx5_0/ports/1/state"), "1: DOWN")
    assert outcome(healthy) == (verdict, label, [])
    assert healthy.decide().state.components["nvidia.peermem"].state == "skipped"


def test_a_geforce_costs_the_a100_beside_it_only_the_label(healthy):
    gpu(healthy, "0000:05:00.0", 1, "2684", "NVIDIA GeForce RTX 4090", "030000", above=["0000:00:02.0"])
    inbox_stack(healthy)
    assert outcome(healthy) == ("dmabuf none", "none", [])


def test_connectx3_has_no_dmabuf(healthy):
    healthy.write(sysfs(NIC, "device"), "0x1007")
    healthy.load("mlx4_core", "mlx4_ib")
    assert outcome(healthy) == ("peermem", "peermem", [])
    inbox_stack(healthy)
    assert outcome(healthy) == ("broken", "none", ["error peer-api-missing"])


@pytest.mark.parametrize(
    ("file", "text"),
    [("/proc/cpuinfo", ARM), ("/proc/cpuinfo", POWER), ("/proc/sys/kernel/arch", "loongarch64")],
)
def test_where_the_platforms_rule_is_unknown_no_change_is_advised(healthy, file, text):
    acs(healthy, TO_NIC, 0x1D)
    iommu_group(healthy, GPU_PATH, 1)
    assert outcome(healthy) == ("broken", "none", ["error acs-redirect", "warning iommu-translating"])
    healthy.write(file, text)
    assert outcome(healthy) == ("unknown", None, [])


def test_a_vm_keeps_its_acs_and_its_iommu(healthy):
    in_vm(healthy)
    assert outcome(healthy) == ("peermem", "peermem", [])
    acs(healthy, TO_NIC, 0x1D)
    assert outcome(healthy) == ("broken", "none", ["error acs-redirect"])
    assert "setpci" not in healthy.decide().state.findings[0].remedy
    iommu_group(healthy, GPU_PATH, 1)
    assert outcome(healthy) == ("unknown", None, [])
    ats(healthy, NIC)
    assert outcome(healthy) == ("peermem", "peermem", [])


@pytest.mark.parametrize(
    ("enabled", "control", "verdict"),
    [(True, 0x5D, "peermem"), (True, 0x1D, "broken"), (False, 0x5D, "broken")],
)
def test_on_bare_metal_ats_needs_acs_to_pass_translated_requests(healthy, enabled, control, verdict):
    ats(healthy, NIC, enabled=enabled)
    acs(healthy, TO_NIC, control)
    assert outcome(healthy)[0] == verdict


@pytest.mark.parametrize(
    ("sockets", "verdict", "label"), [((0, 1), "unknown", None), ((0, 0), "dmabuf", "dmabuf")]
)
def test_a_path_between_cpu_sockets_is_not_promised(host, sockets, verdict, label):
    host.add_gpu("0000:01:00.0", above=bridges(host, ["0000:00:01.0"]), numa_node=0)
    host.add_nic("0000:81:00.0", above=bridges(host, ["0000:80:01.0"]), numa_node=1)
    inbox_stack(host)
    for node, socket in enumerate(sockets):
        host.write(f"/sys/devices/system/node/node{node}/cpulist", f"{node * 16}-{node * 16 + 15}")
        host.write(f"/sys/devices/system/cpu/cpu{node * 16}/topology/physical_package_id", str(socket))
    assert outcome(host) == (verdict, label, [])


@pytest.mark.parametrize(
    ("cpu", "verdict", "label"),
    [
        ("Intel(R) Core(TM) Ultra 9 285K", "unknown", None),
        ("13th Gen Intel(R) Core(TM) i9-13900K", "unknown", None),
        ("Intel(R) Xeon(R) Platinum 8480C", "dmabuf", "dmabuf"),
    ],
)
def test_a_path_through_an_intel_desktop_cpu_is_not_promised(host, cpu, verdict, label):
    host.write("/proc/cpuinfo", f"processor\t: 0\nmodel name\t: {cpu}")
    host.add_gpu("0000:01:00.0", above=bridges(host, ["0000:00:01.0"]))
    host.add_nic("0000:02:00.0", above=bridges(host, ["0000:00:02.0"]))
    inbox_stack(host)
    assert outcome(host) == (verdict, label, [])


@pytest.mark.parametrize(
    ("device_id", "model", "verdict", "label"),
    [("2342", "NVIDIA GH200 480GB", "dmabuf", "dmabuf"), ("2331", "NVIDIA H100 PCIe", "unknown", None)],
)
def test_grace_reaches_its_own_gpu_with_acs_and_the_iommu_on(host, device_id, model, verdict, label):
    host.write("/proc/cpuinfo", ARM)
    above = bridges(host, ["0009:00:00.0"], 0x1D)
    iommu_group(host, gpu(host, "0009:01:00.0", 0, device_id, model, above=above, numa_node=0), 1)
    iommu_group(
        host, host.add_nic("0000:01:00.0", above=bridges(host, ["0000:00:00.0"], 0x1D), numa_node=0), 2
    )
    inbox_stack(host)
    assert outcome(host) == (verdict, label, [])
    assert host.decide().state.findings == ()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ((0x19, 0x15, (4, 4)), ("dmabuf", "dmabuf", [])),
        ((0x1D, 0x1D, (4, 5)), ("broken", "none", ["error data-direct-acs"])),  # as the kernel sets it
        ((0x19, 0x15, (4, 5)), ("unknown", None, ["warning data-direct-acs"])),  # set by setpci
        ((0x00, 0x00, (4, 4)), ("unknown", None, ["warning data-direct-acs"])),  # as on x86
    ],
)
def test_data_direct_needs_acs_partly_on(host, settings, expected):
    gb300(host, *settings)
    assert outcome(host) == expected
    assert all("rdma_topo" in each.remedy for each in host.decide().state.findings)


def test_a_gpu_pairs_with_the_nic_of_its_data_direct_function(host):
    gb300(host)
    state = host.decide().state
    (pair,) = state.diagnosis.topology.pairs
    assert (*(str(card.address) for card in pair.cards), pair.distance.name) == (B300, ITS_NIC, "PXB")
    assert labels_json(state)["accelnode.io/mellanox.count"] == "2"


def test_data_direct_is_unknown_without_root_and_unused_without_its_driver(host):
    gb300(host, 0x1D, 0x1D, (4, 5))
    host.remove(sysfs(DATA_DIRECT, "driver"))
    assert outcome(host) == ("dmabuf", "dmabuf", [])
    gb300(host)
    acs(host, TO_B300, 0x15, size=64)
    assert outcome(host) == ("unknown", "dmabuf", [])


def test_a_snapshot_has_the_platform_and_the_pairs_but_not_the_cards_uuid(host, tmp_path):
    gb300(host, 0x1D, 0x1D, (4, 5))
    gpu(host, "0005:01:00.0", 1, "2331", "NVIDIA H100 PCIe", above=bridges(host, ["0005:00:00.0"]))
    above = ["0006:00:00.0", "0006:01:00.0"]
    gpu(host, "0006:03:00.0", 2, "2331", "NVIDIA H100 PCIe", above=[*above, "0006:02:00.0"])
    other_nic(host, "0006:04:00.0", "bnxt_re0", "bnxt_en", above=[*above, "0006:02:01.0"])
    inbox_stack(host)
    file = tmp_path / "host.tar.gz"
    assert accelnode("snapshot", file, "--host-root", host.root).returncode == 0
    paths = report("doctor", "--host-root", file)["gpudirect"]
    assert [path["message"] for path in paths] == [
        path.message for path in host.decide().state.diagnosis.paths
    ]
    assert (paths[2]["nic"], "Arm" in paths[0]["message"], "bnxt_re0" in paths[1]["message"]) == (
        ITS_NIC,
        True,
        True,
    )
    with tarfile.open(file) as archive:
        assert not any(CARD_UUID in archive.extractfile(each).read() for each in archive if each.isfile())


def test_an_efa_host_is_unknown(host):
    host.add_gpu()
    assert outcome(host) == ("none", "none", [])
    other_nic(host, "0000:10:1b.0", "rdmap16s27", "efa")
    assert outcome(host) == ("unknown", None, [])


@pytest.mark.parametrize(
    ("name", "description"), [("rxe0", ""), ("soft", "rxe"), ("iw", "Software iWARP stack")]
)
def test_rdma_in_software_is_no_nic(host, name, description):
    host.add_gpu()
    path = other_nic(host, "0000:10:00.0", name, "igb")
    host.write(f"{path}/infiniband/{name}/node_desc", description)
    host.write("/sys/devices/virtual/infiniband/virtual/ports/1/state", "4: ACTIVE")
    host.link("/sys/class/infiniband/virtual", "/sys/devices/virtual/infiniband/virtual")
    assert outcome(host) == ("none", "none", [])


BROKEN = "broken", "none", ["error peer-api-missing"]


@pytest.mark.parametrize(
    ("above", "state", "expected"),
    [
        ([PORT, SWITCH, TO_NIC], "4: ACTIVE", ("unknown", None, [])),
        ([PORT, SWITCH, TO_NIC], "1: DOWN", BROKEN),
        (["0000:00:03.0"], "4: ACTIVE", BROKEN),  # an on-board port
    ],
)
def test_another_makers_nic_beside_the_gpu_is_the_one_that_jobs_use(host, above, state, expected):
    host.add_gpu(GPU, above=bridges(host, ABOVE_GPU), numa_node=0)
    host.add_nic("0000:41:00.0", above=bridges(host, ["0000:40:01.0"]), numa_node=0)
    other_nic(host, NIC, "bnxt_re0", "bnxt_en", state, above=above, numa_node=0)
    inbox_stack(host, open_module=False)
    assert outcome(host) == expected


@pytest.mark.parametrize("silent", ["card", "mellanox", "nvidia"])
def test_what_does_not_answer_is_unknown_and_moves_no_label(healthy, silent):
    assert outcome(healthy)[:2] == ("peermem", "peermem")
    facts, silence = healthy.observe(), Silence("/sys/file", 60.0, answered=silent == "card")
    vendors = tuple(replace(each, silence=silence) if each.name == silent else each for each in facts.vendors)
    facts = replace(facts, vendors=vendors, silent_cards={GPU: silence} if silent == "card" else {})
    assert outcome(healthy, facts=facts)[:2] == ("unknown", "peermem")
