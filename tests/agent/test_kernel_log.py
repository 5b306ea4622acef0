"""The kernel log of a live host, and floods of it."""

import asyncio
import ctypes
import errno
import os
import select
from contextlib import closing
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.persistence.memory import LogCursor
from agent.telemetry import log
from agent.telemetry.log import LogFollower
from probes import kernel_log
from probes.kernel_log import KernelLog, parse_records
from probes.root import HostRoot
from tests.support.faults import xid
from tests.support.host import PROFILES
from tests.support.kmsg import Kmsg


def records(numbers, text="harmless"):
    return "".join(f"4,{number},5,-;{text}\n SUBSYSTEM=pci\n" for number in numbers).encode()


def counts(batch):
    return {incident.code: incident.count for incident in batch.incidents}


@pytest.fixture
def live(tmp_path):
    (tmp_path / "dev").mkdir()
    return HostRoot(str(tmp_path), live=True)


@pytest.fixture
def kmsg(tmp_path, live):
    with closing(Kmsg(tmp_path)) as kmsg:
        yield kmsg


@pytest.fixture
def follower(kmsg, live):
    with closing(LogFollower(live, PROFILES, LogCursor())) as follower:
        yield follower


def test_a_fifo_is_read_whole_wherever_its_writers_stop(live):
    os.mkfifo(path := live.locate("/dev/kmsg"))
    data = records(range(3), xid(79))

    @given(st.lists(st.integers(0, len(data))))
    def check(cuts):
        cuts, found = [0, *sorted(cuts), len(data)], []
        with closing(KernelLog(live)) as reader:
            for start, end in pairwise(cuts):
                path.write_bytes(data[start:end])
                found += reader.new_records()
            assert (found, reader.readable) == (parse_records(data), True)

    check()


def test_a_reader_that_wants_only_new_records_takes_none_from_a_fifo(kmsg, live, follower):
    kmsg.log(xid(79))
    with closing(KernelLog(live, skip_old=True)) as reader:
        assert (list(reader.new_records()), reader.readable) == ([], False)
    follower.read()
    assert counts(follower.take()) == {"xid-79": 1}


def test_a_limit_loses_no_record(kmsg, follower):
    kmsg.log(*[xid(13)] * 25)
    assert [follower.read(10) for _ in range(3)] == [True, True, False]
    batch = follower.take()
    assert (counts(batch), batch.cursor) == ({"xid-13": 25}, LogCursor(25, 0))


def test_dev_null_in_place_of_kmsg_is_unreadable(live):
    live.locate("/dev/kmsg").touch()
    reader = KernelLog(live)
    assert (list(reader.new_records()), reader.readable) == ([], False)


def test_a_read_of_a_fifo_ends_though_the_flood_goes_on(kmsg, live, monkeypatch):
    monkeypatch.setattr(kernel_log, "BLOCK_RECORDS", 10)
    kmsg.log(*["old"] * 100)
    with closing(KernelLog(live)) as reader:
        for record in reader.new_records():
            kmsg.log("new")
            assert record.sequence < 200
    assert record.sequence >= 99


def test_a_read_of_the_device_ends_though_the_flood_goes_on_and_overtakes_it(live, monkeypatch):
    """A plain file stands in for /dev/kmsg, since both can seek.

    Every other read fails with EPIPE, as when the ring buffer has overwritten unread records.
    """
    real_read, calls = kernel_log._read, []

    def read(*arguments):
        calls.append(None)
        ctypes.set_errno(errno.EPIPE)
        return -1 if len(calls) % 2 else real_read(*arguments)

    monkeypatch.setattr(kernel_log, "_read", read)
    monkeypatch.setattr(kernel_log, "BLOCK_RECORDS", 2)
    with live.locate("/dev/kmsg").open("ab", buffering=0) as file:
        file.write(records(range(2000)))
        with closing(KernelLog(live)) as reader:
            for expected, record in enumerate(reader.new_records()):
                file.write(records([2000 + expected]))
                assert record.sequence == expected < 3000
    assert record.sequence >= 1999


def test_text_is_made_safe():
    (record,) = parse_records(b"4,0,5,-;a\x1b[2J\xff\r\n")
    assert record.text == "a\ufffd1b[2J\ufffdff"


def test_a_storm_is_one_incident_with_its_count_first_line_and_last_time(kmsg, follower):
    for now in range(10):
        kmsg.log(*[f"{xid(13)}, round {now}"] * 200)
        follower.read(now=now)
    (incident,) = follower.take().incidents
    assert (incident.count, incident.line, incident.at) == (2000, f"{xid(13)}, round 0", 9)


def test_past_the_limit_lines_count_as_lost_but_a_fatal_one_is_kept(kmsg, follower, monkeypatch):
    monkeypatch.setattr(log, "_MOST_KEYS", 10)
    kmsg.log(*(xid(1000 + number) for number in range(100)), xid(79))
    follower.read()
    batch = follower.take()
    assert (len(batch.incidents), counts(batch)["xid-79"], batch.cursor.lost) == (11, 1, 90)


def test_a_harmless_flood_moves_the_stored_cursor_once_a_minute(kmsg, follower, monkeypatch):
    cursors = []
    for now in range(0, 70, 10):
        monkeypatch.setattr(log, "uptime", lambda now=now: now)
        kmsg.log(*["harmless"] * 600)
        follower.read()
        cursors.append(follower.take().cursor)
    assert kmsg.overwritten > 0
    assert cursors == [LogCursor(600, kmsg.overwritten // 7)] * 6 + [LogCursor(4200, kmsg.overwritten)]


def test_repeats_are_paced_and_a_new_code_is_not(kmsg, follower, monkeypatch):
    monkeypatch.setattr(log, "_REPEAT_SPACING", 3600)

    async def scenario():
        taken = asyncio.Queue()
        task = asyncio.create_task(follower.run(lambda: taken.put_nowait(counts(follower.take()))))
        kmsg.log(xid(13))
        assert await taken.get() == {"xid-13": 1}
        for _ in range(5):
            kmsg.log(*[xid(13)] * 200)
            while select.select([kmsg.descriptor], [], [], 0)[0]:  # noqa: ASYNC110
                await asyncio.sleep(0)
        kmsg.log(xid(79))
        assert await taken.get() == {"xid-13": 1000, "xid-79": 1}
        monkeypatch.setattr(log, "_REPEAT_SPACING", 0.05)
        kmsg.log(xid(13))  # a storm's last line is reported too, though no line follows it
        assert await taken.get() == {"xid-13": 1}
        task.cancel()

    asyncio.run(asyncio.wait_for(scenario(), 30))
