"""The `container-toolkit` component, through which the daemon configures the container runtime."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from agent.concurrency.threads import in_thread
from agent.configuration.schema import ToolkitConfig
from agent.runtime.docker import ask_docker
from agent.runtime.journal import Journal
from agent.runtime.plan import FILES, make_plan
from agent.runtime.restart import Ask, begin, conclude, configured, fingerprint, retry_remedy
from agent.runtime.toml import dotted
from agent.runtime.wanted import Handler, RefusedError, vendor_handler, want
from modules.verdict import Verdict, failed, skipped, waiting
from probes.document import DocumentError, suggest
from probes.profile import Profile
from probes.root import HostRoot
from probes.runtime import Runtime

log = logging.getLogger(__name__)


async def ensure(
    host: HostRoot, config: ToolkitConfig, profiles: Sequence[Profile], state_dir: Path, ask: Ask
) -> Verdict:
    """Configures the runtime, and restarts it if needed, which may take minutes.

    It can be cancelled or killed at any point, and the next call resumes from there.
    """
    off = skipped("disabled", "containerToolkit.enabled is false")
    if not host.live:
        return skipped("snapshot", "a snapshot's runtime is left alone") if config.enabled else off
    journal = Journal(state_dir)
    try:
        # Finish a pending restart even if the toolkit is now disabled: it may have left the runtime down.
        if pending := journal.peek().record.trial:
            with journal.locked():
                await conclude(host, journal, _asker(host, pending.runtime, ask))
        return await _ensure(host, config, profiles, journal, ask) if config.enabled else off
    except RefusedError as error:
        return error.verdict
    except DocumentError as error:
        return failed("runtime-config-invalid", str(error), "Correct the file.")
    except OSError as error:
        remedy = "Make it writable, or configure the runtime in the host's image."
        return failed("runtime-config-unwritable", f"{error.filename or state_dir}: {error.strerror}", remedy)


async def _ensure(
    host: HostRoot, config: ToolkitConfig, profiles: Sequence[Profile], journal: Journal, ask: Ask
) -> Verdict:
    handler = _handler(host, config, profiles)
    running = await ask()
    if running and running.name == "docker":
        if not handler:
            return skipped("cdi-unsupported", "cri-dockerd passes no CDI devices on to Docker")
        running = await ask_docker(host)
    if not running:
        if (failures := [*journal.record.failures.values()]) and failures[-1].reason == "runtime-down":
            return failures[-1]
        remedy = "Start it, or name its socket in containerToolkit.socket."
        return waiting("runtime-silent", "no container runtime answers", remedy)
    name = running.name
    if name not in FILES or config.runtime not in (None, name):
        message = f"{name} answers at {running.socket}, not {config.runtime or 'containerd, CRI-O or Docker'}"
        return failed("other-runtime", message, "Check containerToolkit.runtime and containerToolkit.socket.")
    wanted = want(running, handler, cdi=name != "docker")
    if wanted.met_by(running):
        return configured(running, wanted)
    with journal.locked():
        plan = await in_thread(lambda: make_plan(host, name, config.config_file, wanted, running))
        if not plan.edits and wanted.met_by(running) is None:
            return configured(running, wanted)
        mark = fingerprint(plan, wanted, running)
        if earlier := journal.record.failures.get(mark):
            if earlier.reason == "runtime-down":  # the runtime has come back since
                earlier = replace(earlier, reason="runtime-rolled-back", remedy=retry_remedy(name))
                journal.save(failures=journal.record.failures | {mark: earlier})
            return earlier
        await begin(host, journal, name, plan, wanted, mark)
        for edit in plan.edits:
            log.info("set %s in %s", dotted(edit.keys), plan.after.path)
        verdict = await conclude(host, journal, _asker(host, name, ask))
    return verdict or waiting("runtime-busy", f"another program is changing {plan.after.path}")


def _handler(host: HostRoot, config: ToolkitConfig, profiles: Sequence[Profile]) -> Handler | None:
    by_name = {profile.name: profile for profile in profiles}
    if config.add_runtime in by_name:
        return vendor_handler(host, by_name[config.add_runtime], default=config.set_as_default)
    if config.add_runtime:
        message = f"unknown vendor {config.add_runtime!r}; {suggest(config.add_runtime, by_name)}"
    elif config.set_as_default:
        message = "setAsDefault is true, but no vendor is named"
    else:
        return None
    raise RefusedError(failed("no-vendor-runtime", message, "Correct containerToolkit.addRuntime."))


def _asker(host: HostRoot, name: str, ask: Ask) -> Ask:
    async def that_one() -> Runtime | None:
        """Accepts only the runtime `name`. While that is down, `ask` may find another runtime."""
        found = await ask()
        return found if found and found.name == name else None

    return partial(ask_docker, host) if name == "docker" else that_one
