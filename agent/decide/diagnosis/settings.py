"""Findings about settings, labels and annotations that were accepted and do nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import chain, islice

from agent.decide.diagnosis import profiles
from agent.decide.diagnosis.context import Context
from agent.decide.intents import refused_requests
from agent.decide.mistakes.in_file import in_file
from agent.decide.mistakes.mistake import MAX_MISTAKES
from agent.decide.mistakes.on_host import on_host
from agent.decide.requests import vendor_named
from agent.state import Finding
from probes.text import safe_name


def diagnose(context: Context, told: Collection[tuple[str, str]]) -> Iterator[Finding]:
    """`told` holds the code and subject of the findings so far, so that no cause is reported twice."""
    yield from profiles.diagnose(context, told)
    present = {vendor.name for vendor in context.facts.vendors}
    mistakes = chain(
        in_file(context.config, context.profiles, present) if context.profiles else (),
        on_host(context.config, context.facts, context.vendors, context.memory.cards),
    )
    keys = {f"vendors.{name}.cdiHooks" for name in present if ("cdi-hooks-unused", name) in told}
    if any(code == "no-vendor-runtime" for code, _ in told):
        keys |= {"containerToolkit.addRuntime", "containerToolkit.setAsDefault"}
    for each in islice(mistakes, MAX_MISTAKES):
        if each.key not in keys:
            keys.add(each.key)
            subject, evidence = safe_name(each.key), f"the setting does nothing: {each.cause}"
            yield Finding("setting-unused", "warning", subject, evidence, each.remedy)
    for name, error in context.choice.errors.items():
        if name in present and name not in context.choice.unserved:
            remedy = "Correct it. The node goes on with the settings that it had."
            yield Finding("plugin-config-unused", "warning", name, error, remedy)
    absent = {profile.name for profile in context.profiles} - present
    for key, cause in islice(refused_requests(context.memory).items(), MAX_MISTAKES):
        if vendor_named(key) not in absent:
            yield Finding("request-unused", "warning", key, cause, "Remove it, and set the right one.")
