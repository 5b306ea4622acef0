"""What a reload takes down causes no Warning Event and no logged warning, unless it stays down."""

import logging

import pytest
from msgspec.structs import replace

from agent.configuration.schema import ReloadOptions
from agent.daemon.change_log import log_changes
from agent.persistence.memory import Outcome, Reload
from agent.state import KubeletFacts
from probes.readings import Readings
from tests.support import paired
from tests.support.faults import sampled
from tests.support.host import NVIDIA, PROFILES, RDMA

KUBELET = KubeletFacts("kubelet.sock", present=True, registered=frozenset(p.resource.name for p in PROFILES))
PORT_STATE = paired.sysfs(paired.NIC, "infiniband/mlx5_0/ports/1/state")


class Watched:
    """A host with a fabric, and the Warning Events and log warnings of the agent's decisions on it."""

    def __init__(self, host, caplog):
        self.host, self.now, self.state, self._events, self._caplog = host, 9000.0, None, [], caplog
        paired.build(host).function("0000:c4:00.0", "10de:22a3", "068000", driver="nvidia-nvswitch")
        host.write("/proc/1/comm", "systemd")
        self.fabric_manager(runs=True)
        self.decide()
        assert (self.state.condition.done, self.warnings) == (True, [])

    def fabric_manager(self, *, runs):
        self.host.write("/proc/77/comm", "nv-fabricmanage" if runs else "bash")

    def decide(self, after=1):
        self.now += after
        self.host.write("/proc/uptime", f"{self.now:.2f} 1.00")
        samples = sampled({paired.GPU: Readings()}) | sampled({paired.NIC: Readings()}, "mellanox")
        decision = self.host.decide(now=self.now, kubelet=KUBELET, samples=samples)
        log_changes(self.state, decision.state, decision.changes)
        self.state = decision.state
        self._events += [each for each in decision.changes if each.notable and not each.verdict.done]

    def at(self, vendor, *steps, **fields):
        for step in steps:
            reload = Reload(vendor, "token", ReloadOptions(), False, step, **fields)
            self.host.memory = replace(self.host.memory, reload=reload)
            self.decide()

    def finish(self, vendor):
        self.at(vendor, "uncordon", "finish")
        outcome = Outcome("token", "done", "it is loaded and verified")
        self.host.memory = replace(self.host.memory, reload=None).with_boot(reloads={vendor: outcome})
        self.decide()

    def swap_modules(self, vendor, modules):
        self.at(vendor, "unload")
        self.host.unload("nvidia_peermem", *modules)
        self.at(vendor, "unload", "load")
        self.host.load(*modules)
        self.at(vendor, "load", "start", "verify")
        self.host.load("nvidia_peermem")
        self.at(vendor, "verify")

    @property
    def events(self):
        return [f"{each.name} {each.verdict.reason}" for each in self._events]

    @property
    def warnings(self):
        return self.events + [r.getMessage() for r in self._caplog.records if r.levelno >= logging.WARNING]


@pytest.fixture
def watched(host, caplog):
    return Watched(host, caplog)


def reload_up_to_the_fabric(watched):
    watched.at("nvidia", "turn", "withdraw", "cordon", "evict", "stop")
    watched.fabric_manager(runs=False)
    watched.at("nvidia", "stop")
    watched.swap_modules("nvidia", NVIDIA)
    assert not watched.state.components["nvidia.fabric"].done  # so the reload waits for the fabric


def test_a_good_reload_warns_of_nothing(watched):
    for _ in range(2):  # the second reload starts from a `reload` component that is ready
        reload_up_to_the_fabric(watched)
        watched.fabric_manager(runs=True)
        watched.finish("nvidia")
        assert (watched.state.condition.done, watched.warnings) == (True, [])


def test_a_fabric_that_does_not_come_back_is_reported(watched):
    reload_up_to_the_fabric(watched)
    assert watched.warnings == []
    watched.now += 600
    watched.at("nvidia", "verify", failure="verify: it is not running (after 600 s)", stranded=True)
    assert watched.events == ["nvidia.fabric fabric-manager-missing", "nvidia.reload reload-failed"]


@pytest.mark.parametrize(
    ("later", "events"), [("4: ACTIVE", []), ("2: INIT", ["mellanox.health rdma-port-down"])]
)
def test_a_reload_of_the_nics_driver_allows_for_peer_memory_and_the_ports(watched, later, events):
    watched.at("mellanox", "turn", "withdraw", "cordon", "evict", "stop")
    watched.host.write(PORT_STATE, "2: INIT")
    watched.swap_modules("mellanox", RDMA)
    watched.finish("mellanox")
    assert (watched.state.condition.done, watched.warnings) == (False, [])
    watched.host.write(PORT_STATE, later)
    watched.decide(after=300)
    assert watched.events == events
