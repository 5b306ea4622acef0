"""Turn one recorded look at the host into a snapshot's entries."""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from agent import __version__
from agent.config import Config
from agent.memory import Memory
from agent.settings import Settings
from agent.snapshot import context
from agent.snapshot.redact import Redactor
from agent.state import Look, NodeState
from probes.recording import Entry, Recording


def entries_of(
    settings: Settings,
    recording: Recording,
    look: Look,
    *,
    redact: bool,
) -> dict[str, Entry]:
    entries = dict(recording.entries)
    stored = context.Context(
        written_by=f"accelnode {__version__}",
        memory=_portable(look.memory, look.state),
        kubelet=look.kubelet and replace(look.kubelet, looked_at=0.0),
        samples=dict(look.samples),
    )
    entries[context.CONTEXT] = msgspec.json.format(msgspec.json.encode(stored, order="deterministic"))
    entries[context.CONFIG] = msgspec.yaml.encode(settings.config.deciding(Config()))
    for index, path in enumerate(settings.profile_files):
        entries[f"{context.PROFILES}/{index:03}.yaml"] = path.read_bytes()
    if settings.topology_file:
        entries[context.TOPOLOGY] = settings.topology_file.read_bytes()
    if not redact:
        return entries
    redactor = Redactor(settings.host.text("/proc/sys/kernel/hostname"))
    return dict(redactor.entry(name, entry) for name, entry in entries.items())


def _portable(memory: Memory, state: NodeState) -> Memory:
    """Memory is tied to inode numbers and file times, which an archive does not keep."""
    current = {step.module: step.failure for step in state.steps if step.failure}
    modules = {
        name: replace(past, failure=replace(current[name], circumstances="") if name in current else None)
        for name, past in memory.boot.modules.items()
    }
    firmware = {address: replace(answer, binding=None) for address, answer in memory.boot.firmware.items()}
    return memory.with_boot(modules=modules, firmware=firmware)
