"""Display cards and a VM's own network port are listed, and nothing is counted or demanded for them."""

import gzip

import pytest

from agent.local.wait_files import WaitFiles, objection
from agent.reporting.documents import labels_json
from agent.state import KubeletFacts
from tests.support.agent import accelnode, report
from tests.support.host import RDMA
from tests.support.platforms import (
    PROMPT,
    VMBUS,
    alarms,
    default_routes,
    enslave,
    ethernet_vf,
    gpu,
    in_vm,
    inbox_stack,
    roles,
)

KUBELET = KubeletFacts("kubelet.sock", present=True)
BIG, SMALL = "0000:01:00.0", "0000:c1:00.0"
A100 = "20b2", "NVIDIA A100-SXM4-80GB", "030200"
T400 = "1ff2", "NVIDIA T400 4GB", "030000"
GT710 = "128b", "NVIDIA GeForce GT 710", "030000"
GTX1080 = "1b80", "NVIDIA GeForce GTX 1080", "030000"
P4000 = "1bb1", "Quadro P4000", "030000"
RTX4090 = "2684", "NVIDIA GeForce RTX 4090", "030000"
A40 = "2235", "NVIDIA A40", "030000"


def counted(host, config=""):
    state = host.decide(PROMPT + config, kubelet=KUBELET).state
    found = labels_json(state)
    offered = len(state.offers["nvidia"].devices)
    return int(found["nvidia.com/gpu.count"]), offered, found["accelnode.io/wait"], alarms(state)


def test_a_dgx_station_has_four_gpus(host):
    for minor in range(4):
        gpu(host, f"0000:{minor}1:00.0", minor, *A100)
    gpu(host, SMALL, 4, "1fb0", "NVIDIA DGX Display", "030000")
    assert counted(host) == (4, 4, "false", [])
    found = labels_json(host.decide().state)
    assert (found["nvidia.com/gpu.product"], found["nvidia.com/gpu.mode"]) == (
        "NVIDIA-A100-SXM4-80GB",
        "compute",
    )


@pytest.mark.parametrize("driver", ["nvidia", "nouveau", None])
@pytest.mark.parametrize(("big", "small"), [(A100, T400), (A100, P4000), (A40, GT710), (RTX4090, GT710)])
def test_a_display_card_is_left_out_whoever_drives_it(host, big, small, driver):
    gpu(host, BIG, 0, *big)
    gpu(host, SMALL, 1, *small, driver=driver)
    assert counted(host) == (1, 1, "false", [])
    assert roles(host.decide().state) == ["accelerator", "display"]


@pytest.mark.parametrize(
    "cards",
    [
        [T400],
        [RTX4090],
        [T400, GT710],
        [A100, RTX4090],
        [A100, A40],
        [A100, GTX1080],
        [GTX1080, P4000],
        [A100] + [T400] * 3,
    ],
)
def test_cards_that_were_bought_to_compute_all_count(host, cards):
    for minor, card in enumerate(cards):
        gpu(host, f"0000:{minor}1:00.0", minor, *card)
    assert counted(host) == (len(cards), len(cards), "false", [])


@pytest.mark.parametrize(
    ("others", "declined", "is_error"),
    [
        ([RTX4090], GTX1080, False),
        ([T400], GTX1080, False),
        ([RTX4090, GTX1080], GTX1080, True),
        ([A100], A100, True),
        ([A100], A40, True),
        ([], GT710, True),
    ],
)
def test_a_declined_card_is_an_error_unless_it_is_a_lone_old_one(host, others, declined, is_error):
    gpu(host, SMALL, 9, *declined, driver=None)
    for minor, card in enumerate(others):
        gpu(host, f"0000:{minor}1:00.0", minor, *card)
    count, _, wait, found = counted(host)
    assert (count, wait, found) == (
        len(others) + is_error,
        str(is_error).lower(),
        ["error unbound"] * is_error,
    )


def test_an_old_card_that_pods_have_had_is_an_error_when_it_loses_its_driver(host):
    gpu(host, BIG, 0, *RTX4090)
    path = gpu(host, SMALL, 1, *GTX1080)
    host.decide()
    host.remove(f"{path}/driver")
    assert counted(host) == (2, 2, "true", ["error unbound"])


def test_a_display_card_does_not_replace_a_gpu_that_has_gone_and_is_never_missing(host):
    gpu(host, BIG, 0, *A100)
    gpu(host, SMALL, 1, *T400)
    host.decide()
    host.remove(f"/sys/bus/pci/devices/{BIG}")
    state = host.decide().state
    assert (roles(state), list(state.missing["nvidia"])) == (["display"], [BIG])
    gpu(host, BIG, 0, *A100)
    host.remove(f"/sys/bus/pci/devices/{SMALL}")
    assert counted(host) == (1, 1, "false", [])


@pytest.mark.parametrize(("big", "role"), [(RTX4090, "accelerator"), (A100, "display")])
def test_an_excluded_card_may_be_the_one_that_drives_the_screen(host, big, role):
    gpu(host, BIG, 0, *big)
    gpu(host, SMALL, 1, *T400)
    assert roles(host.decide("vendors: {nvidia: {exclude: [01:00.0]}}").state)[1] == role


@pytest.mark.parametrize(
    "setting", ["include: [c1:00.0]", "include: [1ff2]", "resourceByModel: {'*T400*': x.io/small}"]
)
def test_the_configuration_can_make_a_display_card_count(host, setting):
    gpu(host, BIG, 0, *A100)
    gpu(host, SMALL, 1, *T400)
    assert counted(host)[:2] == (1, 1)
    assert counted(host, f"vendors: {{nvidia: {{{setting}}}}}")[0] == 2
    assert counted(host)[:2] == (1, 1)


def test_a_display_card_keeps_its_cdi_number(host):
    gpu(host, BIG, 0, *T400)
    gpu(host, SMALL, 1, *A100)
    assert [device.names[:2] for device in host.decide().state.specs["nvidia"].devices] == [("1", SMALL)]


@pytest.fixture
def guest(host):
    in_vm(host)
    gpu(host, "0002:00:00.0", 0, "2236", "NVIDIA A10")
    inbox_stack(host, open_module=False)
    return host


def on_vmbus(host, address="7870:00:00.0", device_id="101a"):
    """Adds a VMBus function that no driver has bound yet, so it has no network interface."""
    path = f"{VMBUS}/f3a1c2d4-{address[:4]}-4b5e-9c1d-0a1b2c3d4e5f/pci{address[:7]}/{address}"
    for name, value in {"vendor": "0x15b3", "device": f"0x{device_id}", "class": "0x020000"}.items():
        host.write(f"{path}/{name}", value)
    host.link(f"/sys/bus/pci/devices/{address}", path)


def on_oracle(host):
    ethernet_vf(host)
    host.write("/sys/class/dmi/id/chassis_asset_tag", "OracleCloud.com")


PORTS = {
    "azure": lambda host: enslave(host, ethernet_vf(host), "hv_netvsc"),
    "azure, not enslaved yet": on_vmbus,
    "azure, mlx4": lambda host: on_vmbus(host, device_id="1004"),
    "net_failover": lambda host: enslave(host, ethernet_vf(host), "virtio_net"),
    "oracle": on_oracle,
    "default route": lambda host: (ethernet_vf(host), default_routes(host, ens9=200, ens5=100)),
}


@pytest.mark.parametrize("kind", PORTS)
def test_a_vms_own_port_is_listed_and_demands_nothing(guest, kind):
    PORTS[kind](guest)
    guest.unload(*(name for name in RDMA if name in guest.loaded))
    decision = guest.decide(kubelet=KUBELET)
    state, found = decision.state, labels_json(decision.state)
    assert (sorted(roles(state)), alarms(state)) == (["accelerator", "vm-network"], [])
    assert not any(step.load for step in state.steps)
    assert (list(state.offers), state.diagnosis.topology.pairs) == (["nvidia"], ())
    assert {value for key, value in found.items() if key.endswith("wait")} == {"false"}
    assert (found["accelnode.io/mellanox.count"], found["accelnode.io/gpudirect"]) == ("0", "none")


@pytest.mark.parametrize(
    "build",
    [
        ethernet_vf,
        lambda host: enslave(host, ethernet_vf(host), "bonding"),
        lambda host: (ethernet_vf(host), default_routes(host, ens5=200, eth0=100)),
        # A whole card, not a virtual function.
        lambda host: (ethernet_vf(host, device_id="1021"), default_routes(host, ens5=100)),
        lambda host: host.write(
            ethernet_vf(host, "0101:00:02.0") + "/infiniband/mlx5_0/ports/1/link_layer", "InfiniBand"
        ),
    ],
)
def test_a_function_that_was_passed_through_for_rdma_is_a_fabric_card(guest, build):
    build(guest)
    state = guest.decide().state
    assert (sorted(roles(state)), alarms(state)) == (["accelerator", "nic"], ["error peer-api-missing"])


def test_the_port_may_come_and_go(guest, tmp_path):
    files = WaitFiles(tmp_path)

    def flags(now):
        decision = guest.decide(now=now)
        files.publish(decision.state, now)
        assert objection(tmp_path, "mellanox", decision.state.facts.kernel, now) is None
        assert (alarms(decision.state), decision.state.condition.state) == ([], "ready")
        return {key: value for key, value in labels_json(decision.state).items() if key.endswith("wait")}

    on_vmbus(guest)
    before = flags(1000.0)
    guest.remove("/sys/bus/pci/devices/7870:00:00.0")
    assert flags(2000.0) == flags(3000.0) == before
    on_vmbus(guest, "9a31:00:00.0", "1004")
    assert flags(4000.0) == before
    assert sorted(guest.memory.cards) == ["0002:00:00.0", "9a31:00:00.0"]


def test_a_vms_port_keeps_its_role_while_it_is_being_unplugged(guest):
    path = ethernet_vf(guest)
    enslave(guest, path, "virtio_net")
    guest.decide()
    for name in ("net", "infiniband", "driver"):
        guest.remove(f"{path}/{name}")
    state = guest.decide().state
    assert (roles(state), alarms(state)) == (["vm-network", "accelerator"], [])


def test_beside_infiniband_the_port_needs_no_driver_and_hides_no_loss(guest):
    inbox_stack(guest)
    guest.add_nic("0101:00:00.0")
    on_vmbus(guest, device_id="1004")
    state = guest.decide().state
    assert (alarms(state), labels_json(state)["accelnode.io/gpudirect"]) == ([], "dmabuf")
    guest.remove("/sys/bus/pci/devices/0101:00:00.0")
    on_vmbus(guest, "9a31:00:00.0")
    assert list(guest.decide().state.missing["mellanox"]) == ["0101:00:00.0"]


@pytest.mark.parametrize(
    ("config", "pooled"),
    [
        ("", False),
        ("rdma: {pools: [{resourceName: rdma/all, selectors: {vendors: [15b3]}}]}", False),
        ("rdma: {pools: [{resourceName: rdma/dpdk, selectors: {ifNames: [ens5]}}]}", True),
        ("vendors: {mellanox: {include: [101a]}}", True),
    ],
)
def test_the_port_joins_a_pool_only_by_name(guest, config, pooled):
    guest.add_nic("0101:00:00.0", 1)
    enslave(guest, ethernet_vf(guest), "hv_netvsc")
    offers = guest.decide(config, kubelet=KUBELET).state.offers.values()
    nodes = {node for offer in offers for device in offer.devices.values() for node in device.nodes}
    assert ("/dev/infiniband/uverbs0" in nodes) == pooled


def test_a_snapshot_knows_the_port_but_not_its_gateway(guest, tmp_path):
    PORTS["default route"](guest)
    ethernet_vf(guest, "0000:00:06.0", number=1, interface="ens6")
    enslave(guest, ethernet_vf(guest, "0000:00:07.0", number=2, interface="ens7"), "virtio_net", "ens7")
    guest.write("/sys/class/dmi/id/chassis_asset_tag", "asset-4711")
    assert accelnode("snapshot", tmp_path / "host.tar.gz", "--host-root", guest.root).returncode == 0
    devices = report("probe", "--host-root", tmp_path / "host.tar.gz")["devices"]
    assert [each["role"] for each in devices] == ["vm-network", "nic", "vm-network", "accelerator"]
    content = gzip.decompress((tmp_path / "host.tar.gz").read_bytes())
    assert (b"0100A8C0" in content, b"asset-4711" in content) == (False, False)
