"""Keeps every released module, class and function working under the name that it was released with.

This is the only file that knows those names, and the project's own code uses none of them. Importing `agent`
or `probes` installs the finder below. A name's new home is not imported until the name is asked for.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FunctionType, ModuleType

# An old module -> the one that it has become.
MODULES = {
    "agent.cli.sweep": "agent.cli.cleanup_nodes",
    "agent.cluster.sweep": "agent.cluster.cleanup_pods",
    "agent.cluster.turns": "agent.cluster.reload_leases",
    "agent.config": "agent.configuration.schema",
    "agent.daemon.news": "agent.daemon.change_log",
    "agent.decide.diagnosis.case": "agent.decide.diagnosis.context",
    "agent.decide.rivals": "agent.decide.other_plugins",
    "agent.hami": "agent.allocation.hami",
    "agent.kubelet.neighbours": "agent.kubelet.scan",
    "agent.logs": "agent.reporting.logs",
    "agent.memory": "agent.persistence.memory",
    "agent.offer": "agent.allocation.offer",
    "agent.pools": "agent.configuration.rdma_pools",
    "agent.report": "agent.reporting.documents",
    "agent.runtime.trial": "agent.runtime.restart",
    "agent.sample": "agent.snapshot.sample",
    "agent.settings": "agent.configuration.settings",
    "agent.stored": "agent.persistence.versioned",
    "probes.readings.cndev": "probes.vendors.cambricon.cndev_library",
    "probes.readings.mx_smi": "probes.vendors.moffett.mx_smi_tool",
    "probes.readings.nvml": "probes.vendors.nvidia.nvml_library",
}


def _moved(home: str, *names: str) -> dict[str, str]:
    return {name: f"{home}:{name}" for name in names}


# By today's module, an old name -> its new one there, or `module:name` elsewhere.
NAMES = {
    "agent.cli.cleanup_nodes": {"sweep": "cleanup_nodes"},
    "agent.cluster.families": _moved("probes.vendors.families", "Family"),
    "agent.cluster.reload_leases": {"Turns": "ReloadLeases"},
    "agent.concurrency": {
        **_moved("agent.concurrency.tasks", "Broadcast", "backoff", "first_of", "wait_for_event"),
        **_moved("agent.concurrency.threads", "from_thread", "in_thread"),
    },
    "agent.configuration.rdma_pools": {"Seats": "PoolSize"},
    "agent.daemon.change_log": {"log_news": "log_changes"},
    "agent.daemon.once": {"look_once": "scan_once"},
    "agent.daemon.process": {"run_errand": "run_temporary_agent"},
    "agent.decide.diagnosis": {"diagnose": "diagnose_node"},
    "agent.decide.diagnosis.containers": {"findings": "diagnose"},
    "agent.decide.diagnosis.context": {"Case": "Context"},
    "agent.decide.diagnosis.drivers": {"findings": "diagnose", "from_step": "step_finding"},
    "agent.decide.diagnosis.paths": {"findings": "diagnose", "verdicts": "judge"},
    "agent.decide.diagnosis.peermem": {"findings": "diagnose"},
    "agent.decide.diagnosis.resources": {"findings": "diagnose", "verdicts": "judge"},
    "agent.decide.hami": {"displaced": "displaced_by", "hami_stock": "hami_group"},
    "agent.decide.health": {"Health.note": "record"},
    "agent.decide.holders": {"attribute": "with_owners", "held_by_others": "held_under_other_ids"},
    "agent.decide.nic_pools": {"nic_stocks": "nic_groups"},
    "agent.decide.offers": {"Stock": "OfferGroup", "card_stock": "card_group"},
    "agent.decide.other_plugins": {"Rivals": "OtherPlugins", "OtherPlugins.left_to": "verdict_on"},
    "agent.kubelet.scan": {"look": "scan_kubelet"},
    "agent.kubelet.service": {"KubeletService.look": "scan", "KubeletService.look_soon": "scan_soon"},
    "agent.maintenance.reload": {"Reloader.renew_turn": "renew_lease"},
    "agent.runtime.journal": {"Trial": "PendingRestart", "Journal.apply": "write"},
    "agent.snapshot.save": {"entries_of": "snapshot_entries"},
    "agent.state": {"LogNews": "LogBatch", "Look": "Scan"},
    "probes.document": _moved("probes.text_files", "decode_text", "file_stamp"),
    "probes.network": {"lifelines": "essential_interfaces"},
    "probes.profile": _moved("probes.fault_rules", "FaultCode", "FaultSeverity", "LogEvent"),
    "probes.vendors": _moved("probes.vendors.profiles", "load_profiles", "profile_files", "reader_for"),
    "probes.vendors.cambricon": _moved("probes.vendors.cambricon.reader", "Reader"),
    "probes.vendors.hygon": _moved("probes.vendors.hygon.reader", "Reader"),
    "probes.vendors.nvidia": _moved("probes.vendors.nvidia.reader", "Reader"),
}

# An argument of a renamed function -> what the old function called it.
ARGUMENTS = {
    "batch": "news",
    "command": "errand",
    "context": "case",
    "group": "stock",
    "groups": "stocks",
    "other_plugin": "rival",
    "pending": "trial",
    "scan": "look",
}


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _AliasLoader(name, ""))
        if name in NAMES and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _OldNamesLoader(name, spec.origin)
            return spec
        return None


class _AliasLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = import_module(MODULES[self.name])


class _OldNamesLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        names = NAMES[self.name]

        def find(old: str) -> object:
            if old not in names:
                raise AttributeError(f"module {self.name!r} has no attribute {old!r}")
            home, _, new = names[old].rpartition(":")
            return _with_old_arguments(getattr(import_module(home), new) if home else getattr(module, new))

        vars(module)["__getattr__"] = find
        for owner, _, old in (name.partition(".") for name in names if "." in name):
            kind = getattr(module, owner)
            setattr(kind, old, _with_old_arguments(getattr(kind, names[f"{owner}.{old}"])))


def _with_old_arguments(thing: Callable[..., object]) -> Callable[..., object]:
    if not isinstance(thing, FunctionType) or ARGUMENTS.keys().isdisjoint(thing.__annotations__):
        return thing

    new_names = {old: new for new, old in ARGUMENTS.items() if new in thing.__annotations__}

    @wraps(thing)
    def call(*arguments: object, **named: object) -> object:
        return thing(*arguments, **{new_names.get(name, name): value for name, value in named.items()})

    signature = inspect.signature(thing)
    parameters = [each.replace(name=ARGUMENTS.get(name, name)) for name, each in signature.parameters.items()]
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    return call


sys.meta_path.insert(0, _Finder())
