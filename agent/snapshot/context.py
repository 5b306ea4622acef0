"""What a snapshot holds beside the host's files, because reports depend on it too."""

from __future__ import annotations

import msgspec

from agent.memory import Memory
from agent.state import KubeletFacts, Sample
from probes.document import DocumentError, Section
from probes.root import HostRoot

FORMAT_VERSION = 1
CONTEXT = "accelnode/snapshot.json"
CONFIG = "accelnode/config.yaml"
TOPOLOGY = "accelnode/topology.xml"
PROFILES = "etc/accelnode/vendors.d"


class _Header(Section, frozen=True):
    format_version: int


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
        version = msgspec.json.decode(data, type=_Header).format_version
        if version > FORMAT_VERSION:
            raise DocumentError(
                f"{CONTEXT}: the snapshot has format {version}, which needs a newer accelnode"
            )
        return msgspec.json.decode(data, type=Context)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DocumentError(f"{CONTEXT}: {error}") from None
