import secrets

import pytest
from msgspec.structs import replace

from agent.kubelet import answers
from agent.kubelet.wire import device_plugin as wire
from agent.state import Holding
from modules.verify import Firmware, verify_device
from tests.support.allocation import GPU, KUBELET, env, nodes
from tests.support.host import uuid_of


def state_of(host, config="", now=1000.0, **kubelet):
    return host.decide(config, now, kubelet=replace(KUBELET, **kubelet)).state


def health(state, vendor="nvidia"):
    return {name: device.healthy for name, device in state.offers[vendor].devices.items()}


def allocate(state, vendor, *ids):
    (answer,) = answers.allocate(
        state.offers[vendor], wire.AllocateRequest(containers=[{"ids": ids}])
    ).containers
    return nodes(answer), env(answer), [(mount.host_path, mount.read_only) for mount in answer.mounts]


@pytest.fixture
def gpus(host):
    host.add_gpu("0000:0f:00.0", 1)
    host.add_gpu("0000:47:00.0", 0)
    return host


def test_each_vendor_gives_its_own_nodes_and_nothing_else(gpus):
    name = f"{secrets.token_hex(3)}/{secrets.token_hex(4)}"
    gpus.add_nic("0000:0c:00.0", 0)
    gpus.add_nic("0000:0d:00.0", 1, vpd="SW_MNG")
    gpus.add_mlu("0000:4f:00.0", 3)
    gpus.add_dcu("0000:37:00.0", 1)
    gpus.add_spu("0000:3a:00.0", name)
    state = state_of(gpus)
    assert allocate(state, "nvidia", uuid_of(1)) == (
        {"nvidia1", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"},
        {"NVIDIA_VISIBLE_DEVICES": uuid_of(1)},
        [],
    )
    assert allocate(state, "cambricon", "0000:4f:00.0") == (
        {"cambricon_dev3", "cambricon_ipcm3", "cambricon_ctl"},
        {},
        [],
    )
    assert allocate(state, "hygon", "0000:37:00.0") == (
        {"dri/card2", "dri/renderD129", "kfd"},
        {},
        [("/opt/hyhal", True)],
    )
    assert allocate(state, "moffett", "0000:3a:00.0") == ({name}, {}, [])
    assert allocate(state, "mellanox", "62")[0] == {
        f"infiniband/{node}" for node in ("uverbs0", "umad0", "rdma_cm")
    }


def test_moffett_without_discoverable_nodes_names_the_setting(host):
    host.add_spu()
    state = state_of(host)
    assert health(state, "moffett") == {}
    assert "vendors.moffett.deviceNodes" in state.components["moffett.device-plugin"].remedy
    host.write("/dev/mine0")
    state = state_of(host, "vendors: {moffett: {deviceNodes: {3a:00.0: /dev/mine0}}}")
    assert allocate(state, "moffett", "0000:3a:00.0")[0] == {"mine0"}


def test_firmware_is_asked_again_after_a_rebind(host):
    host.add_spu(node="a")
    vendor = replace(host.observe().vendors[0], has_firmware_tool=True)
    (device,) = vendor.devices
    binding = device.function.binding
    answers = (
        Firmware(binding, True),
        Firmware(binding, None),
        Firmware(binding, False),
        Firmware(binding + 1, True),
    )
    states = [verify_device(vendor, device, {"0000:3a:00.0": answer}).state for answer in answers]
    assert states == ["ready", "ready", "waiting", "waiting"]


def test_a_partial_rdma_stack_is_not_handed_out(host):
    host.add_nic()
    host.remove("/dev/infiniband/rdma_cm")
    state = state_of(host)
    assert set(health(state, "mellanox").values()) == {False}
    assert "/dev/infiniband/rdma_cm" in state.components["mellanox.driver"].message


def test_a_bond_member_without_an_rdma_device_is_no_fault(host):
    host.add_nic()
    host.function("0000:0c:00.1", "15b3:1021", "020000", driver="mlx5_core")
    assert state_of(host).components["mellanox.driver"].state == "ready"


def test_one_bad_gpu_leaves_the_others_allocatable(gpus):
    state_of(gpus)
    gpus.remove("/dev/nvidia1")
    assert health(state_of(gpus)) == {uuid_of(1): False, uuid_of(0): True}


def test_an_id_never_changes_once_published(host):
    host.add_gpu()
    host.nvidia_gpu("0000:0f:00.0", 0, "Unknown", "GPU-????????-????-????-????-????????????")
    assert allocate(state_of(host), "nvidia", "0000:0f:00.0")[1] == {"NVIDIA_VISIBLE_DEVICES": "0000:0f:00.0"}
    host.add_gpu()
    host.boot("second")
    assert allocate(state_of(host), "nvidia", "0000:0f:00.0")[1] == {"NVIDIA_VISIBLE_DEVICES": uuid_of(0)}


def test_a_gpu_without_a_uuid_waits_for_its_library_and_stays_excluded(gpus):
    def offered(config, samples):
        return health(gpus.decide(config, kubelet=KUBELET, samples=samples).state)

    state_of(gpus)
    gpus.boot("second")
    gpus.nvidia_gpu("0000:47:00.0", 0, "Unknown", "GPU-????????-????-????-????-????????????")
    assert offered(f"vendors: {{nvidia: {{exclude: {uuid_of(0)}}}}}", {}) == {uuid_of(1): True}
    gpus.write("/usr/lib64/libnvidia-ml.so.1")
    assert offered("", {}) == {uuid_of(1): True, uuid_of(0): False}


def test_swapped_and_replaced_cards_go_by_their_uuids(gpus):
    state_of(gpus)
    gpus.boot("second")
    gpus.add_gpu("0000:0f:00.0", 0)
    gpus.add_gpu("0000:47:00.0", 7)
    state = state_of(gpus)
    assert health(state) == {uuid_of(0): True, uuid_of(7): True}
    assert "nvidia0" in allocate(state, "nvidia", uuid_of(0))[0]


@pytest.mark.parametrize(
    ("holding", "healthy"),
    [
        # One of our own ids, so the kubelet already accounts for it.
        (Holding(GPU, (uuid_of(1),)), [True, True]),
        (Holding(GPU, (f"{uuid_of(1)}::3",)), [False, True]),
        (Holding(GPU, (f"{uuid_of(0)}-9",)), [True, False]),
        (Holding(f"{GPU}.shared", (uuid_of(0),)), [True, False]),
        (Holding(GPU, ("nvidia0",), ("/dev/nvidia0", "/dev/nvidiactl")), [True, False]),
        (Holding(GPU, (uuid_of(1),), ("/dev/nvidia0",)), [True, False]),
        (Holding(GPU, ("untraceable",)), [False, False]),
        (Holding("nvidia.com/hostdev", ("0000:99:00.1",)), [True, True]),
    ],
)
def test_cards_that_pods_got_from_an_earlier_plugin_are_withheld(gpus, holding, healthy):
    assert list(health(state_of(gpus, holdings=(holding,))).values()) == healthy


def test_turning_on_replicas_does_not_book_a_busy_card_twice(gpus):
    state = state_of(gpus, "vendors: {nvidia: {replicas: 2}}", holdings=(Holding(GPU, (uuid_of(0),)),))
    assert [name for name, healthy in health(state).items() if healthy] == [
        f"{uuid_of(1)}::0",
        f"{uuid_of(1)}::1",
    ]


@pytest.mark.parametrize(
    ("kubelet", "yielded"),
    [
        ({"other_sockets": ("/d/nvidia-gpu.sock",)}, True),
        ({"other_sockets": ("/d/x.sock",)}, False),
        ({"other_sockets": ("/d/x.sock",), "allocatable": {GPU: {uuid_of(0)}}}, True),
        ({"other_sockets": ("/d/x.sock",), "allocatable": {GPU: {uuid_of(0)}}, "engaged": {GPU}}, False),
        ({"other_sockets": ("/d/x.sock",), "allocatable": {GPU: {"theirs"}}, "engaged": {GPU}}, True),
        ({"other_sockets": ("/d/x.sock",), "allocatable": {"nvidia.com/mig-1g.5gb": {"a"}}}, True),
        ({"other_sockets": ("/d/x.sock",), "allocatable": None, "checkpointed": {GPU: {"theirs"}}}, True),
        (
            {
                "other_sockets": ("/d/x.sock",),
                "allocatable": {GPU: {"old"}},
                "engaged": {GPU},
                "published": {GPU: {"old"}},
            },
            False,
        ),
        ({"other_sockets": ("/r/gpu.nvidia.com-reg.sock",)}, True),
        ({"allocatable": None, "checkpointed": {GPU: {"theirs"}}}, False),
    ],
)
def test_evidence_of_another_plugin(gpus, kubelet, yielded):
    assert state_of(gpus, **kubelet).offers["nvidia"].yielded == yielded


def test_a_resource_is_taken_back_only_after_a_watched_absence(gpus):
    state_of(gpus, other_sockets=("/d/nvidia-gpu.sock",))
    gpus.boot("second")
    assert state_of(gpus, now=10.0, present=False).offers["nvidia"].yielded
    assert state_of(gpus, now=5000.0).offers["nvidia"].yielded
    assert state_of(gpus, now=5599.0).offers["nvidia"].yielded
    assert not state_of(gpus, now=5600.0).offers["nvidia"].yielded


def test_taking_over_and_switching_off(gpus):
    other_plugin = ("/d/nvidia-gpu.sock",)
    assert (
        not state_of(gpus, "vendors: {nvidia: {takeOver: true}}", other_sockets=other_plugin)
        .offers["nvidia"]
        .yielded
    )
    assert state_of(gpus, "vendors: {nvidia: {devicePlugin: false}}").offers == {}
    assert state_of(gpus, "allocation: {mode: off}").offers == {}


def test_a_stale_cdi_spec_and_a_missing_marker_are_warnings_and_not_failures(gpus):
    gpus.add_nic()
    gpus.load("nvidia_peermem")
    gpus.write(
        "/etc/cdi/nvidia.yaml", "containerEdits:\n  deviceNodes:\n  - {path: /dev/nvidia-uvm, major: 510}"
    )
    gpus.write("/etc/cdi/right.json", '{"deviceNodes": [{"path": "/dev/nvidia-uvm", "major": 509}]}')
    gpus.write("/etc/cdi/broken.json", "{[")
    state = gpus.decide().state
    warnings = {
        (finding.code, finding.subject) for finding in state.findings if finding.severity == "warning"
    }
    assert warnings == {
        ("stale-cdi-spec", "/etc/cdi/nvidia.yaml"),
        ("peermem-marker-missing", "nvidia_peermem"),
    }
    assert state.components["nvidia.peermem"].state == "ready"
