"""The agent defers the imports that it does not need at startup."""

import importlib
import inspect
import pkgutil
import subprocess
import sys

from msgspec import Struct

from agent.cli.main import accelnode
from probes.vendors import shipped


def test_every_command_is_found_under_its_own_name():
    assert [name for name, command in accelnode.commands.items() if command.name != name] == ["sweep"]


def test_the_daemon_starts_without_the_heavy_libraries_and_the_other_commands():
    script = (
        "import gc, sys, agent.cli.main as main, agent.daemon.process; main.accelnode.commands['run'];"
        "assert gc.isenabled(); print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "agent.cli.run" in modules
    assert not modules & {
        "kubernetes",
        "grpc",
        "rich",
        "prometheus_client",
        "psutil",
        "importlib.metadata",
        "pyroute2",
        "agent.cli.reload",
        "agent.check",
        "agent.decide.acceptance.expectation",
        "probes.exercise",
    }


def test_no_deferred_import_hides_the_type_of_a_field():
    """msgspec resolves field annotations for `inspect.signature`, `help` and every conversion."""
    packages = map(importlib.import_module, ("agent", "modules", "probes"))
    found = [each.name for p in packages for each in pkgutil.walk_packages(p.__path__, f"{p.__name__}.")]
    modules = [importlib.import_module(name) for name in found if not name.endswith("__main__")]
    records = {each for module in modules for _, each in inspect.getmembers(module, inspect.isclass)}
    records = {each for each in records if issubclass(each, Struct)}
    assert len(records) > 100
    for record in records:
        assert set(inspect.signature(record).parameters) == set(record.__struct_fields__)


def test_the_idle_daemons_process_queries_need_no_psutil():
    script = (
        "import os, sys; from probes import processes, root, runtime; host = root.HostRoot('/', live=True);"
        "runtime.kubelet_root(host), runtime.runtime_sockets(host);"
        "assert processes.read_process(host, os.getpid()); print(*sys.modules)"
    )
    assert "psutil" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_only_a_present_vendors_folder_is_imported(host):
    host.add_mlu()
    script = f"""
import sys, agent.daemon.process
from agent.cli.main import accelnode
from agent.configuration.schema import MetricsConfig
from agent.daemon.once import scan_once
from agent.metrics.counters import read_counters
from agent.metrics.page import node_page
from agent.configuration.settings import resolve

list(accelnode.commands.values())
scan = scan_once(resolve({{"host_root": "{host.root}"}}))
more = dict(counters=read_counters("default"), config=MetricsConfig(vendor_names=True), node="n")
node_page(scan.state, outputs={{}}, samples=scan.samples, read_errors={{}}, **more)
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in shipped() if f"probes.vendors.{name}" in modules] == ["cambricon"]
    assert "probes.vendors.cambricon.exporter" in modules
    assert "probes.vendors.guards" not in modules
