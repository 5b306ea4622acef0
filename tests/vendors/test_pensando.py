"""AMD Pensando's AI NIC."""

import json
import shutil

import pytest

from agent.reporting.documents import labels_json
from tests.support.allocation import answer, env, nodes, offer_of, served, usable
from tests.support.captures import capture
from tests.support.faults import HOUR, cycle, log
from tests.support.host import PROFILES
from tests.support.nics import add_pensando, is_untouched, port_metrics, to_load, write_counters
from tests.support.platforms import VMBUS, alarms, in_vm, inbox_stack

NIC, VNIC = "amd.com/nic", "amd.com/vnic"
FIRST, SECOND, VF = "0000:09:00.0", "0000:69:00.0", "0000:09:00.1"


def test_the_peer_memory_module_is_loaded_where_it_is_installed(host):
    add_pensando(host, ready=False)
    assert to_load(host) == ["ionic_rdma", "ib_uverbs", "rdma_ucm", "ib_umad"]
    host.install("ib_peer_mem")
    assert "ib_peer_mem" in to_load(host)


def test_a_pod_gets_whole_nics_and_virtual_functions_as_from_amds_plugin(host):
    parent = add_pensando(host, FIRST)
    add_pensando(host, SECOND, 1)
    host.link(f"{add_pensando(host, VF, 2, ids='1dd8:1003')}/physfn", parent)
    host.function("0000:0a:00.0", "1dd8:1004", "020000", driver="ionic")
    state = served(host)
    assert (usable(state), alarms(state)) == ({NIC: [FIRST, SECOND], VNIC: [VF]}, [])
    assert nodes(answer(state, NIC, SECOND)) == {f"infiniband/{n}" for n in ("uverbs1", "umad1", "rdma_cm")}
    assert env(answer(state, NIC, FIRST, SECOND)) == {"PCIDEVICE_AMD_COM_NIC": f"{FIRST},{SECOND}"}
    assert env(answer(state, VNIC, VF)) == {"PCIDEVICE_AMD_COM_VNIC": VF}
    assert labels_json(state)["accelnode.io/pensando.count"] == "2"
    assert [each.names[-1] for each in state.specs["pensando"].devices] == ["ionic_0", "ionic_1"]
    claimable = served(host, "allocation: {mode: dra}").claimable.values()
    assert [each.address for each in claimable if each.offered] == [FIRST, SECOND]


def test_a_function_that_is_passed_into_a_vm_is_a_vnic(host):
    add_pensando(host, FIRST, ids="1dd8:1003")
    in_vm(host)
    state = served(host)
    assert (usable(state), env(answer(state, VNIC, FIRST))) == (
        {VNIC: [FIRST]},
        {"PCIDEVICE_AMD_COM_VNIC": FIRST},
    )


def test_a_vms_own_port_is_not_waited_for(host):
    path = add_pensando(host, FIRST, ids="1dd8:1003", ready=False)
    moved = f"{VMBUS}/00000000-0000-4000-8000-000000000001/pci0000:09/{FIRST}"
    shutil.move(host.root / path[1:], host.root / moved[1:])
    host.remove(f"/sys/bus/pci/devices/{FIRST}")
    host.link(f"/sys/bus/pci/devices/{FIRST}", moved)
    state = served(host)
    assert (to_load(host), usable(state), alarms(state)) == ([], {}, [])
    assert labels_json(state)["accelnode.io/wait"] == "false"


@pytest.mark.parametrize("board", ["100e", "4008", "5001", "5200"])
def test_a_services_card_gets_nothing_unless_it_is_included(host, board):
    add_pensando(host, ready=False, board=board)
    host.function("0000:0a:00.0", "1dd8:1004", "020000", driver="ionic")
    assert is_untouched(host)
    assert "ionic_rdma" in to_load(host, "vendors: {pensando: {include: ['1002']}}")


@pytest.mark.parametrize(("socket", "yielded"), [("amd.com_nic.sock", True), ("amd.com_gpu", False)])
def test_the_agent_yields_to_amds_nic_plugin_and_not_to_its_gpu_plugin(host, socket, yielded):
    add_pensando(host)
    assert offer_of(served(host, other_sockets=(f"/r/{socket}",)), NIC).yielded == yielded


def test_the_operators_blacklist_means_waiting_for_it(host):
    add_pensando(host, ready=False)
    host.unload("ionic")
    host.remove(f"/sys/devices/pci0000:09/{FIRST}/driver")
    host.write("/etc/modprobe.d/blacklist-ionic-netop.conf", "blacklist ionic")
    driver = host.decide().state.vendor("pensando")[1].components["driver"]
    assert (driver.state, "Network Operator" in driver.message) == ("waiting", True)
    assert "ionic" not in to_load(host)


def test_gpudirect_is_by_dmabuf_or_by_the_api_of_amds_package(host):
    host.add_gpu("0000:09:01.0")
    add_pensando(host)
    inbox_stack(host)
    assert labels_json(host.decide().state)["accelnode.io/gpudirect"] == "dmabuf"
    host.load("ib_peer_mem")
    host.write("/proc/kallsyms", "0000000000000000 T ib_register_peer_memory_client\t[ib_peer_mem]")
    assert to_load(host) == ["nvidia_peermem"]


def test_its_counters_have_the_names_of_a_real_card(host):
    names = json.loads(capture("more/rdma-statistic-ionic.json").read_text())[0].keys() - {"ifname", "port"}
    counters = dict.fromkeys(names, 1) | {"tx_rdma_ucast_bytes": 100, "rx_rdma_ucast_pkts": 7}
    write_counters(host, add_pensando(host), **counters)
    (profile,) = (each for each in PROFILES if each.name == "pensando")
    assert port_metrics(host, "pensando") == dict.fromkeys(profile.rdma.errors, 1) | {
        "transmit_bytes_total": 101,
        "receive_bytes_total": 2,
        "transmit_packets_total": 2,
        "receive_packets_total": 8,
    }


@pytest.mark.parametrize(
    ("trouble", "recovery"),
    [
        ("FW heartbeat stalled at -1342169688", "FW heartbeat restored at 7"),
        ("FW stopped 0x0", "FW running 0x1"),
    ],
)
def test_a_nic_is_withdrawn_until_its_firmware_is_back(host, trouble, recovery):
    add_pensando(host, FIRST)
    add_pensando(host, SECOND, 1)
    log(host, f"ionic {FIRST}: {trouble}", f"ionic {SECOND} ens1np0: Link up - 400 Gbps")
    assert usable(cycle(host, HOUR).state) == {NIC: [SECOND]}
    log(host, f"ionic {FIRST}: {recovery}")
    assert usable(cycle(host, HOUR).state) == {NIC: [FIRST, SECOND]}
