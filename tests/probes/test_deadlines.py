"""A scan goes on when a file does not answer, and reads only what an event names."""

import os
import signal
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.snapshot.sample import RELEASE
from probes import kernel_files, slow_reads
from probes.observer import Observer
from probes.root import HostRoot
from probes.text import real_name, safe_name, safe_text
from probes.unknown import NotRead, Unreadable, Unsupported
from tests.support.blocking import blocked, busy_threads
from tests.support.host import PROFILES
from tests.support.waiting import becomes, eventually

GPU, NIC, OTHER_NIC = "0000:0f:00.0", "0000:0c:00.0", "0000:0d:00.0"


def helper_pid():
    kernel_files.start(wait=True)
    return kernel_files._helper._process.pid


def helper_threads():
    return len(os.listdir(f"/proc/{helper_pid()}/task"))


def observer_of(host, *, live=False):
    return Observer(HostRoot(str(host.root), live), PROFILES, {})


def by_address(facts):
    return {str(device.address): device for device in facts.devices}


def test_stuck_cards_keep_their_last_answers_at_one_thread_each_and_the_rest_is_read(host):
    gpu, nic, other = host.add_gpu(GPU), host.add_nic(NIC, 0), host.add_nic(OTHER_NIC, 1)
    observer = observer_of(host)
    before, threads = by_address(observer.observe()), busy_threads()
    files = {NIC: f"{nic}/driver_override", OTHER_NIC: f"{other}/sriov_numvfs"}
    with blocked(host, *files.values(), f"{nic}/infiniband/mlx5_0/ports/1/state"):
        host.remove(f"{gpu}/driver")
        host.remove(f"{other}/driver")
        for _ in range(20):
            facts = observer.observe()
        assert {name: (each.file, each.answered) for name, each in facts.silent_cards.items()} == {
            name: (file, True) for name, file in files.items()
        }
        devices = by_address(facts)
        assert devices[NIC] == before[NIC]
        assert devices[GPU].function.driver is devices[OTHER_NIC].function.driver is None
        eventually(lambda: busy_threads() <= threads)
        eventually(lambda: helper_threads() <= 1 + 2 + len(files))  # main thread, 2 idle connections

        # As after a restart: the card is listed, and what is known of it is marked as incomplete.
        first = observer_of(host).observe()
        assert (by_address(first).keys(), first.silent_cards[NIC].answered) == (before.keys(), False)
    becomes(lambda: observer.observe().silent_cards, {})


def test_an_answer_that_comes_too_late_is_not_taken_for_a_later_binding(host):
    gpu, observer = host.add_gpu(GPU, minor=0), observer_of(host, live=True)
    with blocked(host, f"/proc/driver/nvidia/gpus/{GPU}/information"):
        assert not observer.observe().silent_cards[GPU].answered
    (host.root / gpu[1:] / "driver").rename(host.root / "kept, so that the inode is not used again")
    host.add_gpu(GPU, minor=3)
    assert eventually(lambda: observer.observe().devices[0].identity.minor is not None)
    assert observer.observe().devices[0].identity.minor == 3


def test_a_bridge_that_blocks_is_not_held_against_the_cards_below_it(host):
    bridge = host.function("0000:0e:00.0", "1000:c030", "060400")
    host.add_gpu(GPU, above=["0000:0e:00.0"])
    with blocked(host, f"{bridge}/config"):
        facts = observer_of(host).observe()
    assert (facts.silent_cards, list(facts.silent_parts)) == ({}, ["bridge 0000:0e:00.0"])
    assert [port.address for route in facts.routes.values() for port in route.bridges] == ["0000:0e:00.0"]


def test_a_part_that_waits_for_a_busy_one_is_not_stuck():
    def busy():
        until = time.thread_time() + 0.8
        while time.thread_time() < until:
            sum(range(10_000))
        return "done"

    inner, outer = slow_reads.SlowReads(remember=False), slow_reads.SlowReads(remember=False)
    assert outer.gather({"outer": lambda: inner.one("inner", busy, None)}, deadline=0.5) == {"outer": "done"}


def test_a_card_whose_vendor_file_blocks_is_unreadable_and_hides_no_other(host):
    host.add_gpu(GPU)
    with blocked(host, f"{host.add_nic(NIC)}/vendor"):
        facts = observer_of(host).observe()
    assert (list(by_address(facts)), facts.unreadable, list(facts.silent_cards)) == ([GPU], (NIC,), [NIC])


def test_a_file_on_disk_that_blocks_costs_one_thread_and_no_other_vendor(host, monkeypatch):
    host.add_gpu()
    host.add_dcu()
    observer = observer_of(host)
    observer.observe()
    threads = busy_threads()
    monkeypatch.setattr(slow_reads, "DEADLINE", 0.5)
    with blocked(host, "/etc/modprobe.d/on-a-dead-mount.conf"):
        host.unload("hycu")

        def only_that_part_is_old():
            facts = observer.observe()
            loaded = {vendor.name: vendor.loaded for vendor in facts.vendors}
            return list(facts.silent_parts) == ["modprobe.d"] and loaded == {"nvidia": True, "hygon": False}

        for _ in range(5):
            eventually(only_that_part_is_old)
        eventually(lambda: busy_threads() <= threads + 1)
    eventually(lambda: observer.observe().is_complete)


def test_a_helper_that_was_killed_is_replaced(host):
    root, killed = HostRoot.open(host.root), helper_pid()
    os.kill(killed, signal.SIGKILL)
    assert root.text("/proc/sys/kernel/osrelease") == RELEASE
    assert helper_pid() != killed


def test_the_helper_holds_nothing_but_its_own_connections():
    targets = []
    for descriptor in Path(f"/proc/{helper_pid()}/fd").iterdir():
        if descriptor.is_symlink():
            targets.append(os.path.basename(os.path.realpath(descriptor)).partition(":")[0])
    assert {"null", "socket"} <= set(targets)
    assert "pipe" not in targets


def test_an_event_has_only_its_own_card_read_again(host):
    gpu, nic = host.add_gpu(GPU), host.add_nic(NIC)
    observer = observer_of(host, live=True)
    observer.observe()
    host.remove(f"{gpu}/driver")
    host.remove(f"{nic}/driver")

    def drivers(*paths):
        return [each.function.driver for each in observer.observe([p[4:] for p in paths]).devices]

    assert drivers(gpu) == ["mlx5_core", None]
    assert drivers(f"{nic}/infiniband/mlx5_0") == [None, None]
    host.remove(f"/sys/bus/pci/devices/{NIC}")
    assert drivers(nic) == [None]
    assert observer.observe([nic[4:]]).unreadable == ()


@pytest.mark.parametrize(
    "cause", ["a new card", "a card in another's place", "a module's event", "a module gone meanwhile"]
)
def test_any_other_event_has_the_whole_host_read(host, cause):
    gpu, nic = host.add_gpu(GPU), host.add_nic(NIC)
    host.function("0000:11:00.0", "1af4:1041", "020000")
    observer = observer_of(host, live=True)
    observer.observe()
    host.remove(f"{nic}/driver")
    if cause == "a card in another's place":
        (host.root / "sys/bus/pci/devices/0000:11:00.0").rename(host.root / "removed")
        path = host.add_gpu("0000:11:00.0", 1)
    elif cause == "a new card":
        path = host.add_gpu("0000:10:00.0", 1)
    elif cause == "a module's event":
        path = "/sys/module/nvidia"
    else:
        path = gpu
        host.unload("nvidia_uvm")
    assert by_address(observer.observe([path[4:]]))[NIC].function.driver is None


@pytest.mark.parametrize("unknown", [NotRead(), Unreadable(), Unsupported()])
def test_testing_an_unknown_value_for_truth_raises(unknown):
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(unknown)


@given(st.binary(min_size=1).filter(lambda name: b"\0" not in name))
def test_any_name_becomes_one_harmless_line_and_can_be_opened_again(name):
    safe = safe_name(os.fsdecode(name))
    assert os.fsencode(real_name(safe)) == name
    assert len(safe.splitlines()) == 1
    assert not any(byte < 0x20 or byte == 0x7F for byte in safe.encode())


@given(st.binary())
def test_any_content_becomes_text_that_drives_no_terminal(data):
    assert not set(safe_text(data).encode()) & set(b"\x1b\x07\x08\r\x7f")


def test_an_escape_cannot_lead_out_of_the_root():
    assert real_name("\ufffd2e\ufffd2e\ufffd2fetc") == "\ufffd2e\ufffd2e\ufffd2fetc"
