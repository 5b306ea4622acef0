"""Turn one recorded scan of the host into a snapshot's entries."""

from __future__ import annotations

import re

import msgspec
from msgspec.structs import replace

from agent import __version__
from agent.configuration.schema import Config
from agent.configuration.settings import Settings
from agent.persistence.memory import Memory
from agent.snapshot import context
from agent.snapshot.free_text import Scrubber
from agent.snapshot.host_files import given_to_modules, reduce_host_files
from agent.snapshot.redact import Redactor
from agent.snapshot.settings_files import parameter_values, stored_config, stored_profiles, stored_topology
from agent.state import NodeState, Scan
from probes.facts import HostFacts
from probes.recording import Entry, Recording


def snapshot_entries(
    settings: Settings,
    recording: Recording,
    scan: Scan,
    *,
    redact: bool,
) -> dict[str, Entry]:
    """Returns the archive's entries by path. Secrets are always left out; `redact` also hides identifiers."""
    facts, config = scan.state.facts, settings.config.deciding(Config())
    # Drop the settings of a vendor package that is broken here: another machine would not know its name.
    known = {profile.name for profile in settings.profiles}
    config = replace(config, vendors={name: each for name, each in config.vendors.items() if name in known})
    entries = reduce_host_files(recording.entries, facts)
    entries.pop(context.CONTEXT, None)  # present if the host root is itself a snapshot
    entries[context.CONFIG] = msgspec.yaml.encode(stored_config(config))
    for index, profile in enumerate(stored_profiles(settings.profiles) if settings.profile_files else ()):
        entries[f"{context.PROFILES}/{index:03}.yaml"] = msgspec.yaml.encode(profile)
    if settings.stated_places:
        entries[context.TOPOLOGY] = stored_topology(settings.stated_places)
    host_name = replace(settings.host, recording=None).text("/proc/sys/kernel/hostname")
    redactor = Redactor(host_name, settings.node_name, _common_words(facts)) if redact else None
    scrubber = Scrubber(given_to_modules(recording.entries) | parameter_values(config), entries, redactor)
    stored = context.Context(
        written_by=f"accelnode {__version__}",
        memory=_portable(scan.memory, scan.state),
        kubelet=scan.kubelet and replace(scan.kubelet, looked_at=0.0),
        samples=dict(scan.samples),
    )
    tree = scrubber.scrub(msgspec.to_builtins(stored, order="deterministic"))
    entries[context.CONTEXT] = msgspec.json.format(msgspec.json.encode(tree))
    return dict(redactor.entry(name, entry) for name, entry in entries.items()) if redactor else entries


def _common_words(facts: HostFacts) -> set[str]:
    """Returns words that occur in messages on any similar host, and so must not be redacted as its name."""
    phrases = ["host localhost node gpu nic driver kernel", facts.platform.distribution]
    for vendor in facts.vendors:
        phrases += [vendor.name, *(module.name for module in vendor.all_modules)]
        phrases += [name for device in vendor.devices for name in (device.model, device.identity.product)]
    return {word for phrase in phrases for word in re.findall(r"\w+", (phrase or "").lower())}


def _portable(memory: Memory, state: NodeState) -> Memory:
    """Returns `memory` without what depends on inode numbers and file times, which an archive loses."""
    current = {step.module: step.failure for step in state.steps if step.failure}
    modules = {
        name: replace(past, failure=replace(current[name], circumstances="") if name in current else None)
        for name, past in memory.boot.modules.items()
    }
    firmware = {address: replace(answer, binding=None) for address, answer in memory.boot.firmware.items()}
    layouts = {
        name: replace(each, released=dict.fromkeys(each.released))
        for name, each in memory.boot.layouts.items()
    }
    return memory.with_boot(modules=modules, firmware=firmware, layouts=layouts)
