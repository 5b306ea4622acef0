"""A fatal line in the middle of a flood of kernel lines.

As a module it is the flood: `python -m tests.bench.flood ROOT SEQUENCE LINE...` logs the lines in turn, and
each line of its stdin as that comes. A process of its own, so that it does not slow the benchmark's timers.
"""

import select
import subprocess
import sys
import time
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

from agent.kubelet.wire import device_plugin as wire
from tests.bench.host import CARDS
from tests.bench.processes import cpu_seconds, pss
from tests.bench.report import Result, ms
from tests.support.agent import accelnode
from tests.support.host import uuid_of
from tests.support.kmsg import Kmsg

RATE = 23_000  # lines a second
RECORDS = 16_384  # a kernel's buffer grows with its CPUs, to 2 MiB on a training server
SECONDS = 10  # of flood before each fatal line


def xid(address, number):
    return f"NVRM: Xid (PCI:{address[:-2]}): {number}, pid=7062, name=python, Ch 00000008"


def measure(bench):
    cards = [Path(gpu).name for gpu in bench.host.gpus]
    aer = "PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)"
    floods = (
        ["IN=eth0 OUT= SRC=10.0.0.1 DST=10.0.0.2 LEN=60 TTL=64 PROTO=TCP SPT=40000 DPT=22 SYN"],
        [f"nvidia {card}: {aer}" for card in cards],
        [xid(card, 13) for card in cards],
    )
    with closing(Kmsg(bench.host.root, RECORDS)):
        bench._restart_agent()  # it opens the log once
        request = wire.AllocateRequest(containers=[{"ids": [uuid_of(0)]}])
        allocate = bench.kubelet.timer("Allocate", request, wire.AllocateResponse)
        pid, sequence, lost, told, calls, load = bench.agent.pid, 0, 0, [], [], []
        before = most = pss(pid)
        for index, lines in enumerate(floods, 1):
            command = sys.executable, "-m", __name__, bench.host.root, str(sequence), *lines
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as flood:
                flood.stdout.readline()
                started, used = time.perf_counter(), cpu_seconds(pid)
                while time.perf_counter() < started + SECONDS:
                    calls.append(allocate())
                    time.sleep(0.02)
                load.append((cpu_seconds(pid) - used) / SECONDS)
                most = max(most, pss(pid))
                began = time.perf_counter()
                print(xid(cards[-index], 79), file=flood.stdin, flush=True)
                told.append(bench.kubelet.told(CARDS - index) - began)
                logged, overwritten = map(int, flood.communicate()[0].split())
            assert logged > 0.95 * RATE * SECONDS, f"the flood had only {logged} lines"
            sequence, lost = sequence + logged, lost + overwritten
    (bench.host.root / "dev/kmsg").unlink()
    directory = bench.host.root.parent
    options = "--config", directory / "config.yaml", "--state-dir", directory / "state"
    cleared = accelnode(
        "clear-fault", "--all", "--host-root", bench.host.root, "--run-dir", directory / "run", *options
    )
    assert cleared.returncode == 0, cleared.stderr
    bench.kubelet.told(CARDS)
    bench._settle()

    what = f"Xid 79 to kubelet told, under {RATE:,} kernel lines a second"
    figure = "{} among harmless lines, {} among AER errors, {} among Xid 13".format(*map(ms, told))
    cost = f"up to {max(load):.0%} of a core, {lost:,} lines overwritten"
    yield Result(what, figure, cost, None, "under 1 s", max(told) < 1)
    yield Result(
        f"Memory over {sequence:,} kernel lines",
        f"{most - before:+.1f} MiB",
        f"before: {before:.1f} MiB",
        most / before,
        "within 5 MiB",
        most - before <= 5,
    )
    yield Result("Slowest Allocate in that flood", ms(max(calls)), "", None, "under 1 s", max(calls) < 1)


def main(root, sequence, *lines):
    kmsg, lines = Kmsg(Path(root), RECORDS, int(sequence)), cycle(lines)
    print("flooding", flush=True)
    began, logged = time.perf_counter(), 0
    while True:
        due = int((time.perf_counter() - began) * RATE) - logged
        kmsg.log(*islice(lines, due))
        logged += due
        if select.select([sys.stdin], [], [], 0.001)[0]:
            if not (line := sys.stdin.readline()):
                break
            kmsg.log(line.strip())
    print(kmsg.sequence - int(sequence), kmsg.overwritten)


if __name__ == "__main__":
    main(*sys.argv[1:])
