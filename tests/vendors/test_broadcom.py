"""Broadcom's RoCE NICs, which are left alone until the configuration names them."""

import pytest

from agent.reporting.documents import labels_json
from probes.readings import Readings
from tests.support.allocation import answer, nodes, offer_of, served, usable
from tests.support.faults import HOUR, cycle, log, sampled
from tests.support.nics import add_broadcom, is_untouched, port_metrics, to_load, write_counters
from tests.support.platforms import alarms, inbox_stack

ON, POOL = "vendors: {broadcom: {}}", "rdma/rdma_shared_device_a"
FIRST, SECOND = "0000:23:00.0", "0000:43:00.0"


@pytest.mark.parametrize("ready", [False, True])
def test_a_port_gets_nothing_by_default_even_with_an_rdma_device(host, ready):
    add_broadcom(host, ready=ready, ids="14e4:16d7")
    assert is_untouched(host)


def test_a_chip_without_roce_gets_nothing_even_when_asked(host):
    host.function(FIRST, "14e4:165f", "020000", driver="tg3")
    host.function(SECOND, "14e4:16d0", "020000", driver="bnxt_en")
    state = served(host, ON)
    assert (state.vendors, state.steps, alarms(state)) == ((), (), [])


def test_doctor_says_when_enabling_the_vendor_would_help(host):
    host.add_gpu("0000:23:01.0")
    add_broadcom(host)
    state = served(host)
    assert [each.severity for each in state.findings if "broadcom" in each.remedy] == ["info"]
    assert (POOL in usable(state), alarms(state)) == (False, [])


def test_the_peer_memory_module_is_loaded_where_it_is_installed(host):
    add_broadcom(host, ready=False)
    assert to_load(host, ON) == ["bnxt_re", "ib_uverbs", "rdma_ucm", "ib_umad"]
    host.install("ib_peer_mem")
    assert "ib_peer_mem" in to_load(host, ON)


def test_a_pod_shares_every_nic_that_has_roce_switched_on(host):
    add_broadcom(host, "0000:01:00.0", 2, ids="14e4:16d8", ready=False)
    add_broadcom(host, FIRST)
    add_broadcom(host, SECOND, 1, ids="14e4:1750")
    state = served(host, ON)
    assert (len(usable(state)[POOL]), alarms(state)) == (63, [])
    names = "uverbs0", "uverbs1", "umad0", "umad1", "rdma_cm"
    assert nodes(answer(state, POOL, "0")) == {f"infiniband/{name}" for name in names}
    assert labels_json(state)["feature.node.kubernetes.io/rdma.available"] == "true"
    assert [each.names[-1] for each in state.specs["broadcom"].devices] == ["bnxt_re0", "bnxt_re1"]
    claimable = served(host, f"{ON}\nallocation: {{mode: dra}}").claimable.values()
    assert [each.address for each in claimable if each.offered] == [FIRST, SECOND]
    assert offer_of(served(host, ON, other_sockets=("/r/rdma_shared_device_a.sock",)), POOL).yielded


def test_gpudirect_is_by_dmabuf_with_the_kernels_driver(host):
    host.add_gpu("0000:23:01.0")
    add_broadcom(host)
    inbox_stack(host)
    state = host.decide(ON).state
    assert (labels_json(state)["accelnode.io/gpudirect"], alarms(state)) == ("dmabuf", [])


@pytest.mark.parametrize("retransmits", ["to_retransmits", "local_ack_timeout_err"])
def test_its_counters_under_the_old_names_and_the_new(host, retransmits):
    write_counters(host, add_broadcom(host), tx_bytes=10, rx_pkts=2, active_qps=5, **{retransmits: 3})
    assert port_metrics(host, "broadcom", ON) == {
        "transmit_bytes_total": 10,
        "receive_packets_total": 2,
        retransmits: 3,
    }


@pytest.mark.parametrize(
    ("line", "code", "lasts"),
    [
        (": QPLIB: bnxt_re_is_fw_stalled: FW STALL Detected. cmdq[0xe]=0x3 waited", "nic-stalled", True),
        (" ens0np0: Firmware reset aborted", "nic-recovery-failed", True),
        (" ens0np0: Fatal firmware reset event, data1: 0x201, data2: 0x0", "nic-restarting", False),
        (" ens0np0: Non-fatal firmware reset event, data1: 0x301, data2: 0x0", None, False),
    ],
)
def test_kernel_lines(host, line, code, lasts):
    add_broadcom(host, FIRST)
    log(host, f"bnxt_en {FIRST}{line}")
    state = cycle(host, config=ON, samples=None).state
    assert [each.fault for each in state.findings if each.fault] == ([code] if code else [])
    assert bool(usable(state)[POOL]) == (code is None)
    later = cycle(host, HOUR, ON, sampled({FIRST: Readings()}, "broadcom")).state
    assert bool(usable(later)[POOL]) != lasts
