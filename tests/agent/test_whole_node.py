"""Faults of switches, NICs, a card's other functions and cards that are named by number."""

import pytest

from agent.decide.health import clear_faults
from tests.support.agent import accelnode
from tests.support.faults import BRIDGE, FIRST, SECOND, alarms, cycle, healthy, log, xid

SWITCH, NIC, TWIN = "0000:84:00.0", "0000:e1:00.0", "0000:e1:00.1"
SXID = f"nvidia-nvswitch1: SXid (PCI:{SWITCH}): "
FATAL = "PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer"
STALLED = f"mlx5_core {NIC}: device's health compromised - reached miss count"
HOUR = 4600.0


@pytest.fixture
def switched(gpus):
    gpus.function(SWITCH, "10de:22a3", "068000", driver="nvidia-nvswitch", above=["0000:83:01.0"])
    return gpus


@pytest.fixture
def nics(host):
    for number, address in enumerate((NIC, TWIN)):
        host.add_nic(address, number, above=["0000:e0:01.0"])
    return host


def test_a_harmless_switch_error_is_only_counted(switched):
    log(switched, SXID + "22013, Non-fatal, Link 44 Minion Link DLREQ interrupt", SXID + "22013, Data {0x0}")
    state = cycle(switched).state
    assert (alarms(state), state.faults[SWITCH]["sxid-22013"].count) == ([], 2)


def test_a_fatal_switch_error_takes_every_gpu_and_is_one_finding(switched):
    log(switched, SXID + "12028, Data {0x000001c0}", SXID + "20034, Fatal, Link 48 LTSSM Fault Up", xid(45))
    state = cycle(switched, HOUR).state
    assert (alarms(state), state.condition.reason) == ([f"error sxid-20034 {SWITCH}"], "device-fault")
    assert "nvidia-smi --gpu-reset &&" in state.findings[0].remedy
    assert healthy(switched, HOUR) == [False, False]
    switched.memory = clear_faults(switched.memory, frozenset({SWITCH}), frozenset())
    assert healthy(switched, HOUR) == [True, True]


def test_clearing_a_gpu_says_that_its_switch_keeps_it_out(switched, agent):
    log(switched, SXID + "20034, Fatal, Link 48 LTSSM Fault Up")
    agent.config.touch()
    done = accelnode("clear-fault", FIRST, *agent.common)
    assert (done.returncode, f"until the switch {SWITCH} is cleared" in done.stderr) == (1, True)
    assert accelnode("clear-fault", FIRST, SWITCH, *agent.common).returncode == 0
    assert "fault" not in accelnode("top", *agent.common).stdout


def test_a_switch_takes_its_bridges_fault_and_recovers_without_a_library(switched):
    log(switched, "pcieport 0000:83:01.0: DPC: containment event, status:0x1f01 source:0x0000")
    assert [healthy(switched, now) for now in (1000.0, 1300.0)] == [[False, False], [True, True]]


def test_a_nic_whose_firmware_has_stopped_is_withdrawn_though_its_port_is_active(nics):
    log(
        nics,
        STALLED,
        f"mlx5_core {NIC}: synd 0x7: irisc not responding",
        f"mlx5_core {NIC}: wait_func:1132:(pid 100): CREATE_DCT(0x710) timeout. Will cause a leak",
    )
    state = cycle(nics, HOUR).state
    assert alarms(state) == [f"error nic-stalled {NIC}"]
    assert [each.healthy for each in state.vendors[0].devices] == [False, True]


@pytest.mark.parametrize("recovery", ["health recovery succeeded", "firmware version: 28.39.1002"])
def test_a_nic_returns_once_its_firmware_has_started_again(nics, recovery):
    log(nics, STALLED, f"mlx5_core {NIC}: {recovery}")
    state = cycle(nics).state
    assert (alarms(state), list(state.faults[NIC])) == ([], ["nic-stalled"])
    log(nics, f"mlx5_core {NIC}: {recovery}", STALLED, f"mlx5_core {NIC}: {recovery}", STALLED)
    assert alarms(cycle(nics).state) == [f"error nic-stalled {NIC}"]


def test_a_virtual_functions_trouble_is_not_its_cards(nics):
    function = "0000:e1:00.2"
    log(nics, STALLED.replace(NIC, function), f"vfio-pci {function}: not ready 65535ms after FLR; giving up")
    assert alarms(cycle(nics).state) == []


def test_a_pcie_error_of_one_function_counts_for_all_functions_of_its_card(gpus, nics):
    log(gpus, f"snd_hda_intel {SECOND[:-1]}1: {FATAL}", f"mlx5_core {TWIN}: {FATAL}")
    faulty = [address for address, codes in cycle(gpus).state.faults.items() if "aer-fatal" in codes]
    assert faulty == [SECOND, TWIN, NIC]


def test_an_xid_finds_a_gpu_that_is_not_function_0(host):
    host.add_gpu("0000:0f:00.3")
    log(host, xid(79))
    assert healthy(host) == [False]


def test_the_kernels_verdict_on_a_recovery_decides(gpus):
    log(gpus, f"nvidia {FIRST}: {FATAL}", f"pcieport {BRIDGE}: AER: device recovery successful")
    assert (alarms(cycle(gpus).state), healthy(gpus)) == ([f"warning aer-recovered {FIRST}"], [True, True])
    log(gpus, f"pcieport {BRIDGE}: AER: device recovery failed")
    assert alarms(cycle(gpus, HOUR).state) == [f"error aer-recovery-failed {FIRST}"]


def test_cambricons_card_number_is_that_of_its_device_node(host):
    host.add_mlu("0000:4f:00.0", 1)
    host.add_mlu("0000:50:00.0", 0)
    log(host, "CNRM: Xid [Card1]: 12, heartbeat", "CNRM: Xid [Card0-MI2]: 1, User input cap value")
    state = cycle(host).state
    assert alarms(state) == ["error mlu-xid-12 0000:4f:00.0"]
    assert list(state.faults["0000:50:00.0"]) == ["mlu-xid-1"]


def test_a_line_that_comes_before_the_card_has_its_number_is_kept(host):
    host.add_mlu(ready=False)
    log(host, "CNRM: Xid [Card0]: 8, HBM Init Status 0x3")
    cycle(host)
    host.add_mlu()
    assert "error mlu-xid-8 0000:4f:00.0" in alarms(cycle(host).state)
    assert list(host.memory.boot.faults) == ["0000:4f:00.0"]
