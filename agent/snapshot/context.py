"""The agent's own data in a snapshot, which reports also need: memory, kubelet facts and samples."""

from __future__ import annotations

from msgspec.structs import replace

from agent.persistence.memory import Memory
from agent.persistence.versioned import decode_stored
from agent.state import KubeletFacts, Sample
from probes.document import DocumentError, Section
from probes.kernel import read_uptime
from probes.root import HostRoot

FORMAT_VERSION = 1
CONTEXT = "accelnode/snapshot.json"
CONFIG = "accelnode/config.yaml"
TOPOLOGY = "accelnode/topology.xml"
PROFILES = "etc/accelnode/vendors.d"


class Context(Section, frozen=True):
    format_version: int = FORMAT_VERSION
    written_by: str = ""
    memory: Memory = Memory()
    kubelet: KubeletFacts | None = None
    samples: dict[str, Sample] = {}  # what the vendors' libraries and tools answered


def read_context(host: HostRoot) -> Context:
    data = None if host.live else host.read(f"/{CONTEXT}")
    if data is None:
        return Context()
    try:
        return decode_stored(data, Context, FORMAT_VERSION)
    except ValueError as error:
        raise DocumentError(f"{CONTEXT}: {error}") from None


def resume(host: HostRoot, memory: Memory, now: float) -> Memory:
    """Adapts a snapshot's memory for a daemon to continue from, as if the snapshot had just been taken."""
    taken = read_uptime(host)
    boot = memory.boot.shifted(0.0 if taken is None else now - taken)
    return replace(memory, reload=None, boot=replace(boot, relayout=None))
