"""The inputs of a diagnosis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from agent.configuration.schema import Config
from agent.decide.delivery import Delivery
from agent.persistence.memory import Exercised, Memory, NodeChoice
from agent.state import KubeletFacts, LogBatch, VendorState
from modules.plan import Step
from modules.policy import Policy
from modules.verdict import Verdict
from probes.facts import Device, HostFacts, VendorFacts
from probes.profile import Profile
from probes.rdma import RdmaPort
from probes.topology import Topology
from probes.vendors.profiles import Note

_NO_LINK = ("Polling", "Disabled")  # the physical states of an uncabled InfiniBand and Ethernet port


class Context(Struct, frozen=True):
    facts: HostFacts
    config: Config
    policy: Policy
    vendors: Sequence[VendorState]
    steps: Sequence[Step]
    topology: Topology
    kubelet: KubeletFacts | None
    memory: Memory
    missing: Mapping[str, Mapping[str, Verdict]]
    log: LogBatch | None
    delivery: Delivery
    profiles: Sequence[Profile] = ()  # of absent vendors too; without them the file's names are not checked
    shutting_down: bool = False
    choice: NodeChoice = NodeChoice()
    links: Mapping[str, int] = {}
    exercised: Mapping[str, Exercised] = {}
    vendor_notes: Sequence[Note] = ()
    exporter_failures: Mapping[str, str] = {}

    def in_use(self) -> Iterator[tuple[VendorFacts, VendorState]]:
        """The vendors that the agent manages: not disabled, opted out, or left with no card for pods."""
        for vendor, state in zip(self.facts.vendors, self.vendors, strict=True):
            if state.components["driver"].state != "skipped":
                yield vendor, state

    def is_cabled(self, nic: Device, port: RdmaPort) -> bool:
        """Whether the port has a link, or is known to have had one."""
        key, memory = f"{nic.address}/{port.number}", self.memory
        return port.physical_state not in _NO_LINK or key in memory.cabled or key in memory.boot.ports

    def state_of(self, vendor: str) -> VendorState:
        return next(state for state in self.vendors if state.name == vendor)
