"""Removes what the agent has published and stored, and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from agent.allocation.offer import OWN_SOCKETS
from agent.cluster import cordon, writes
from agent.cluster.api import Api, ApiError
from agent.cluster.node import Node
from agent.cluster.reload_leases import ReloadLeases
from agent.cluster.slices import delete_slices
from agent.configuration.schema import Config
from agent.configuration.settings import Settings
from agent.configuration.text import KEPT_COPIES
from agent.decide.intents import RELOAD
from agent.local.cdi import OWN_SPECS
from agent.maintenance import shutdown_hook

_CONFLICTS = 5

Removal = Callable[[Node, Config], writes.Write | None]


def _own_labels(node: Node, _: Config) -> writes.Write | None:
    owned = node.owned_by(writes.OWN_MANAGER)
    return writes.apply(node, writes.OWN_MANAGER, force=True, metadata={}) if owned else None


def _annotations(node: Node, _: Config) -> writes.Write | None:
    keys = [*node.annotated_by(writes.NOTES_MANAGER), *node.annotated_by(writes.HAMI_MANAGER)]
    # Cleanup deletes the record of handled reload tokens, so a reinstalled agent would act on one again.
    keys += [key for key in node.annotations if key.startswith(RELOAD)]
    body = {"metadata": {"annotations": dict.fromkeys(keys)}}
    return writes.merge(node, writes.NOTES_MANAGER, body) if keys else None


def _condition(node: Node, _: Config) -> writes.Write | None:
    if writes.CONDITION not in node.conditions:
        return None
    return writes.apply(node, writes.OWN_MANAGER, force=True, metadata={}, status={"conditions": []})


def _taints(node: Node, config: Config) -> writes.Write | None:
    """Removes the startup taint, which nothing else would lift once the agent is gone."""
    kept = [taint for taint in node.taints if taint["key"] != config.cluster.startup_taint]
    return writes.taints(node, kept) if len(kept) < len(node.taints) else None


_REMOVALS: dict[str, Removal] = {
    "our labels": _own_labels,
    "the labels that we kept for other projects": lambda node, config: writes.share(node, {}, config),
    "our annotations": _annotations,
    f"the condition {writes.CONDITION} and the fault condition": _condition,
    "the startup taint": _taints,
    "our cordon": lambda node, _: cordon.uncordon(node),
}


def clean_cluster(api: Api, name: str, config: Config, *, dry_run: bool) -> Iterator[str]:
    """Removes what the agent put in the cluster, and yields a description of each. Raises ApiError."""
    for what, removal in _REMOVALS.items():
        if _remove(api, name, config, removal, dry_run=dry_run):
            yield what
    leases = ReloadLeases(api, name, config.maintenance)
    for what, delete in (("ResourceSlice", partial(delete_slices, api, name)), ("Lease", leases.give_up)):
        try:
            yield from (f"the {what} {each}" for each in delete(dry_run=dry_run))
        except ApiError as error:
            if error.status not in (403, 404):  # RBAC does not grant this API, or the cluster lacks it
                raise


def _remove(api: Api, name: str, config: Config, removal: Removal, *, dry_run: bool) -> bool:
    for left in reversed(range(_CONFLICTS)):
        try:
            write = removal(Node.fetch(api, name), config)
            if write and not dry_run:
                write.send(api)
            break
        except ApiError as error:
            if error.status == 404:
                return False
            if error.status != 409 or not left:
                raise
    return write is not None


async def clean_units(settings: Settings, *, dry_run: bool) -> list[str]:
    """Stops the shutdown hook's unit. Call this before `clean_host`: the unit creates files as it stops."""
    hook = settings.run_dir and shutdown_hook.ShutdownHook.of(settings.host, settings.run_dir)
    if not (hook and await hook.is_there()):
        return []
    if not dry_run:
        await hook.stop()
    return [f"the unit {hook.unit}"]


def clean_host(settings: Settings, *, dry_run: bool) -> Iterator[Path]:
    """Deletes and yields the agent's files. Never removes a whole tree, as others may share a directory."""
    kubelet = settings.kubelet and settings.kubelet.following(settings.host)
    feature_file = settings.config.labels.feature_file
    places = [
        (settings.cdi_dir, OWN_SPECS),
        (kubelet and kubelet.device_plugins, OWN_SOCKETS),
        (kubelet and kubelet.root / "plugins_registry", OWN_SOCKETS),
        (settings.run_dir, "ready/*"),
        (settings.run_dir, "control.sock"),
        (settings.run_dir, "check.*"),
        (settings.run_dir, shutdown_hook.NOTICE),
        (settings.run_dir, shutdown_hook.LOCK),
        (settings.state_dir, "state.json*"),
        (settings.config_copy.parent if settings.config_copy else None, KEPT_COPIES),
    ]
    paths = [path for directory, pattern in places if directory for path in sorted(directory.glob(pattern))]
    for path in paths + [Path(name) for name in [feature_file] if name and Path(name).exists()]:
        if not dry_run:
            path.unlink(missing_ok=True)
        yield path
    if settings.run_dir and not dry_run:
        with suppress(OSError):
            (settings.run_dir / "ready").rmdir()
