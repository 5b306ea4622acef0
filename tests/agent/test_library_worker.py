"""When a library hangs, crashes or raises on one card, the other cards are still checked."""

import asyncio
import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from agent.concurrency.tasks import Broadcast
from agent.configuration.schema import MetricsConfig
from agent.state import Sample
from agent.telemetry import library, sampler
from agent.telemetry.sampler import Sampler
from agent.telemetry.service import TelemetryService
from probes.root import HostRoot
from probes.vendors.hygon import hwmon_sysfs
from tests.support.sampling import LIVE, build_library, sample, set_trouble, workers

GPUS = FIRST, SECOND = "0001:03:00.0", "0002:03:00.0"


@pytest.fixture
def nvidia(host, tmp_path):
    for number, address in enumerate(GPUS):
        host.add_gpu(address, number)
    return replace(host.observe().vendors[0], library=build_library(tmp_path, "nvml.c", "libnvidia-ml.so.1"))


@pytest.fixture
def cambricon(host, tmp_path):
    for number in range(2):
        host.add_mlu(f"000{number + 1}:05:00.0", number)
    return replace(host.observe().vendors[0], library=build_library(tmp_path, "cndev.c", "libcndev.so"))


@pytest.fixture
def started(monkeypatch):
    """The worker processes started so far."""
    children, child = [], library.Child

    def start(*arguments, **options):
        children.append(child(*arguments, **options))
        return children[-1]

    monkeypatch.setattr("modules.channel.Child", start)
    return children


def checked(taken):
    return [each.checked for each in taken.devices.values()]


@pytest.mark.parametrize("name", ["nvidia", "cambricon"])
def test_a_hang_on_one_card_needs_no_new_worker_and_ends_by_itself(request, name, started):
    vendor = request.getfixturevalue(name)
    card = str(vendor.cards[0].address)

    async def scenario():
        taker = Sampler(LIVE)
        await taker.sample(vendor, 60)
        set_trouble(vendor.library, f"hang@{card} ecc=5")
        first = await taker.sample(vendor, 1)
        second = await taker.sample(vendor, 600)  # the hung card is not waited for again
        set_trouble(vendor.library, "")
        last = second
        while last.verdict.state != "ready":
            last = await taker.sample(vendor, 60)
        await taker.close()
        return first, second, last

    first, second, last = asyncio.run(asyncio.wait_for(scenario(), 60))
    assert [checked(each) for each in (first, second, last)] == [[False, True], [False, True], [True, True]]
    assert [each.values.get("ecc_uncorrected") for each in second.devices.values()] == [None, 5]
    assert (first.verdict.reason, len(started), workers(vendor.library)) == ("calls-failed", 1, [])
    assert f"{card} could not be checked" in first.verdict.message


def test_a_running_worker_that_hangs_on_every_card_is_ended(nvidia):
    async def scenario():
        taker = Sampler(LIVE)
        await taker.sample(nvidia, 60)
        set_trouble(nvidia.library, "hang")
        return await taker.sample(nvidia, 0.3)

    taken = asyncio.run(scenario())
    assert (taken.verdict.reason, checked(taken), workers(nvidia.library)) == (
        "library-hung",
        [False] * 2,
        [],
    )


@pytest.mark.parametrize("name", ["nvidia", "cambricon"])
def test_a_card_that_crashes_the_library_is_asked_last_and_then_left_out(request, name, started):
    vendor = request.getfixturevalue(name)
    samples = sample(vendor, *[f"crash@{vendor.cards[0].address}"] * 4)
    assert [checked(each) for each in samples] == [[False, True]] * 4
    assert len(started) == 3
    (verdict,) = {each.verdict for each in samples}
    assert (verdict.reason, "Segmentation fault" in verdict.message) == ("calls-failed", True)
    assert "assertion failed in the library" in verdict.evidence


def test_a_card_that_was_left_out_is_asked_again(nvidia, monkeypatch):
    troubles = f"crash@{FIRST}", f"crash@{FIRST}", ""
    assert checked(sample(nvidia, *troubles)[-1]) == [False, True]
    monkeypatch.setattr(library, "_LEFT_OUT_SECONDS", 0)
    assert checked(sample(nvidia, *troubles)[-1]) == [True, True]


def test_a_librarys_output_is_bounded_safe_and_never_blocks_it(nvidia, tmp_path):
    (tmp_path / "loud.c").write_text(
        r"""#include <stdio.h>
        int nvmlInitWithFlags(unsigned flags) {
            for (int n = 0; n < 999; n++) fprintf(stderr, "\033[2J\377 %d %0999d\n", n, 0);
            return 9;
        }"""
    )
    verdict = sample(
        replace(nvidia, library=build_library(tmp_path, tmp_path / "loud.c", "libnvidia-ml.so.1"))
    ).verdict
    assert (verdict.reason, len(verdict.evidence)) == ("library-failed", 10)
    assert all(line.isprintable() and len(line) < 310 for line in verdict.evidence)


def test_an_exception_costs_one_card(nvidia):
    script = f"""
import sys
from probes.readings import worker
from probes.vendors.nvidia.nvml_library import Library

read = Library.read
Library.read = lambda self, address: read(self, address) if address != {FIRST!r} else b"\\xff".decode()
worker.main("nvml", "/", sys.argv[1])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, nvidia.library.path], **pipes) as worker:
        print(1, 60, *GPUS, file=worker.stdin, flush=True)
        answers = [msgspec.json.decode(worker.stdout.readline()) for _ in range(5)]
    first, second = (answer["readings"] for answer in answers if "readings" in answer)
    assert (first["checked"], second["checked"]) == (False, True)
    assert "UnicodeDecodeError" in str(first["failures"])


def test_an_exception_in_sysfs_costs_one_card(host, monkeypatch):
    host.add_dcu("0000:37:00.0", 0, gpu_busy_percent=0)
    host.add_dcu("0000:38:00.0", 1, gpu_busy_percent=1)
    monkeypatch.setattr(hwmon_sysfs, "add_readings", lambda entry, _: 1 / entry.integer("gpu_busy_percent"))
    taken = sample(host.observe().vendors[0], root=HostRoot.open(host.root))
    assert (taken.verdict.reason, checked(taken)) == ("calls-failed", [False, True])


@pytest.mark.parametrize(
    ("trouble", "age", "starts"), [("no-access", 0, 2), ("no-access", 600, 1), (f"no-access@{FIRST}", 0, 1)]
)
def test_an_old_worker_that_can_check_no_card_is_replaced(nvidia, started, monkeypatch, trouble, age, starts):
    monkeypatch.setattr(sampler, "_START_AGAIN", age)
    sample(nvidia, trouble, trouble)
    assert len(started) == starts


@pytest.mark.parametrize(("trouble", "pauses"), [(f"lost@{FIRST}", [15] * 3), ("no-driver", [15, 30, 60])])
def test_only_a_source_that_fails_as_a_whole_is_asked_less_often(nvidia, monkeypatch, trouble, pauses):
    waited = []

    async def until(_, __, seconds):
        waited.append(seconds)
        if len(waited) == len(pauses):
            raise StopAsyncIteration

    monkeypatch.setattr(Broadcast, "until", until)
    set_trouble(nvidia.library, trouble)
    service = TelemetryService(LIVE, ["nvidia"], MetricsConfig(), {}, lambda: None)
    service.publish(SimpleNamespace(readable={"nvidia": nvidia}))
    with suppress(StopAsyncIteration):
        asyncio.run(service.run())
    assert waited == pauses


def test_a_change_of_the_cards_starts_the_back_off_afresh(nvidia, monkeypatch):
    waited = []

    async def until(_, __, seconds):
        waited.append(seconds)
        if len(waited) == 3:
            service.start_over()
        if len(waited) == 4:
            raise StopAsyncIteration

    monkeypatch.setattr(Broadcast, "until", until)
    set_trouble(nvidia.library, "crash")
    service = TelemetryService(LIVE, ["nvidia"], MetricsConfig(), {}, lambda: None)
    service.publish(SimpleNamespace(readable={"nvidia": nvidia}))
    with suppress(StopAsyncIteration):
        asyncio.run(service.run())
    assert waited == [15, 30, 60, 15]


def test_workers_leave_no_descriptor_behind(nvidia):
    def descriptors():
        """Counts open descriptors by target, since earlier tests' descriptors may close meanwhile."""
        found = Counter()
        for name in os.listdir("/proc/self/fd"):
            with suppress(FileNotFoundError):
                found[os.readlink(f"/proc/self/fd/{name}")] += 1
        return found

    sample(nvidia)
    before = descriptors()
    sample(nvidia, "", "crash", "no-driver", f"crash@{SECOND}")
    assert descriptors() <= before


def test_a_sample_of_the_first_release_counts_as_checked():
    readings = {"values": {}, "traits": {}, "faults": {}, "ports": {}, "errors": 0}
    old = {"verdict": {"state": "ready", "reason": "sampling", "message": ""}, "devices": {FIRST: readings}}
    assert checked(msgspec.convert(old, Sample)) == [True]
