"""A made-up host with a kernel log, and cycles of the agent's loop on it."""

from agent.state import KubeletFacts, Sample
from agent.telemetry.log import LogFollower
from modules.verdict import ready
from probes.readings import Readings
from probes.root import HostRoot
from tests.support.host import PROFILES

FIRST, SECOND, BRIDGE = "0000:0f:00.0", "0000:47:00.0", "0000:00:01.0"
HOUR = 4600.0  # an hour after the default time of the lines that `log` writes


def sampled(readings, vendor="nvidia"):
    """Samples of `readings`, as from a library that has opened each card."""
    for index, each in enumerate(readings.values()):
        each.traits["index"] = str(index)
    return {vendor: Sample(ready("sampling", ""), readings)}


PASSING = sampled({FIRST: Readings()})


def two_gpus(host):
    host.add_gpu(FIRST, 0, above=[BRIDGE])
    host.add_gpu(SECOND, 1)
    return host


def alarms(state):
    return [f"{f.severity} {f.fault or f.code} {f.device}" for f in state.findings if f.severity != "info"]


def xid(number, bus="0f"):
    return f"NVRM: Xid (PCI:0000:{bus}:00): {number}, pid=7062, name=python, Ch 00000008"


def log(host, *lines, at=1000):
    before = getattr(host, "records", [])
    host.records = before + [f"4,{len(before) + n},{at * 10**6},-;{line}" for n, line in enumerate(lines)]
    host.write("/dev/kmsg", "\n".join(host.records))


def cycle(host, now=1000.0, config="", samples=PASSING):
    """One cycle as a freshly started agent would run it, from the kernel log and the stored state."""
    follower = LogFollower(HostRoot.open(host.root), PROFILES, host.memory.boot.log)
    follower.read()
    resources = frozenset(profile.resource.name for profile in PROFILES)
    kubelet = KubeletFacts("kubelet.sock", present=True, registered=resources)
    return host.decide(config, now, samples=samples, log=follower.take(), kubelet=kubelet)


def healthy(host, *arguments, **options):
    return [
        device.healthy
        for device in cycle(host, *arguments, **options).state.offers["nvidia"].devices.values()
    ]
