"""The stored results of `accelnode check`, and what they still say of the node.

A pass and a rate hold for one boot and one version of the drivers. A failure holds until a later pass.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.persistence.memory import Check, Exercised, Memory
from agent.state import Finding
from probes.facts import Device, HostFacts
from probes.text import timestamp
from probes.topology import Pair, Topology

CARD_TESTS = CONTEXT, MEMORY = "context", "memory"
COPY_RATE, PEER_COPY, PEER_RATE, CONTROL = "copy-rate", "peer-copy", "peer-rate", "rdma-control"
TRANSFERS = {"peermem": "rdma-peermem", "dmabuf": "rdma-dmabuf"}  # by route
CODES = "check-failed", "check-slow"


def rate_of(test: str) -> str:
    return PEER_RATE if test == PEER_COPY else f"{test}-rate"


def path_name(card: Device, rdma_device: str) -> str:
    """The subject under which transfer tests between a card and an RDMA device are stored."""
    return f"{card.address} to {rdma_device}"


def rdma_device_of(pair: Pair | None, config: Config) -> str | None:
    """The RDMA device to test with: the configured one, or else the one that a job on this pair would use."""
    if config.check.rdma_device or pair is None:
        return config.check.rdma_device
    return pair.nearer.name if pair.nearer else next(iter(pair.nic.device.rdma_devices), None)


def subjects_of(facts: HostFacts, topology: Topology, config: Config) -> dict[str, Device | None]:
    """The test subjects whose results count, each with its card.

    A transfer counts only through the RDMA device that `rdma_device_of` gives for the accelerator.
    """
    nics = {name: card for vendor in facts.vendors for card in vendor.cards for name in card.rdma_devices}
    subjects: dict[str, Device | None] = dict(nics)
    for card in (place.device for place in topology.accelerators):
        subjects[str(card.address)] = card
        if name := rdma_device_of(topology.pair_of(card), config):
            subjects |= {path_name(card, name): card, name: nics.get(name)}
    return subjects


def driver_versions(facts: HostFacts, card: Device | None) -> dict[str, str | None]:
    involved = (v for v in facts.vendors if v.profile.provides_rdma or (card and card.vendor == v.name))
    return {vendor.name: vendor.driver.version for vendor in involved}


def in_force(facts: HostFacts, topology: Topology, config: Config, memory: Memory) -> dict[str, Exercised]:
    """The stored results that still apply, by subject. A replaced card's results are dropped."""
    subjects = subjects_of(facts, topology, config) if memory.exercised else {}
    found = {}
    for subject, stored in memory.exercised.items():
        card = subjects.get(subject)
        if subject not in subjects or _is_replaced(stored, card.identity.uuid if card else None):
            continue
        if (stored.boot_id, stored.drivers) != (memory.boot.id, driver_versions(facts, card)):
            # Drop `context` failures too: a reboot may fix them, as when a library is newer than the driver.
            lasting = (each for each in stored.checks if each.is_broken and each.name != CONTEXT)
            stored = replace(stored, checks=tuple(lasting))
        if stored.checks:
            found[subject] = stored
    return found


def store(memory: Memory, fresh: Mapping[str, Exercised]) -> Memory:
    """Merges new results into the memory. A failure stays if the new run could not repeat that test."""
    kept = dict(memory.exercised)
    for subject, new in fresh.items():
        if any(map(_has_run, new.checks)):
            standing = _standing_failures(kept[subject], new) if subject in kept else {}
            kept[subject] = replace(new, checks=tuple(({c.name: c for c in new.checks} | standing).values()))
    return replace(memory, exercised=kept).with_boot(check_error=None)


def _has_run(check: Check) -> bool:
    return check.result in ("pass", "fail") or bool(check.rates)


def _standing_failures(old: Exercised, new: Exercised) -> dict[str, Check]:
    if _is_replaced(old, new.uuid):
        return {}
    settled = {each.name for each in new.checks if _has_run(each)}
    if not any(each.is_broken for each in new.checks):
        # If a run without failures skips a test, that test and its rate no longer apply, as when its module
        # has been removed.
        skipped = {each.name for each in new.checks if each.result == "skipped"}
        settled |= skipped | set(map(rate_of, skipped))
    standing = (each for each in old.checks if each.is_broken and each.name not in settled)
    return {each.name: replace(each, at=old.time_of(each)) for each in standing}


def _is_replaced(stored: Exercised, uuid: str | None) -> bool:
    return bool(uuid and stored.uuid and uuid != stored.uuid)


def forget_failures(memory: Memory, addresses: Iterable[str]) -> Memory:
    wanted = set(addresses)
    kept = {
        subject: stored
        for subject, stored in memory.exercised.items()
        if stored.address not in wanted or all(each.result != "fail" for each in stored.checks)
    }
    return replace(memory, exercised=kept)


def failures(exercised: Mapping[str, Exercised]) -> Iterator[tuple[Exercised, Check]]:
    return (
        (stored, each) for stored in exercised.values() for each in stored.checks if each.result == "fail"
    )


def findings(exercised: Mapping[str, Exercised], error: str | None) -> Iterator[Finding]:
    if error:
        evidence = f"the agent could not run its check: {error}"
        yield Finding("check-not-run", "warning", "check.automatic", evidence, "Run `accelnode check`.")
    for stored, check in failures(exercised):
        said = check.evidence if check.is_broken else f"{check.measured}; expected {check.expected}"
        evidence = f"{check.name} failed at {timestamp(stored.time_of(check))}: {said}"
        if check.is_broken:
            yield Finding("check-failed", "error", check.subject, evidence, check.remedy, stored.address)
        else:
            yield Finding("check-slow", "warning", check.subject, evidence, check.remedy, stored.address)
