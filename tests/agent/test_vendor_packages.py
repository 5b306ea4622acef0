"""A separately installed package adds a vendor, and a broken one costs only that vendor."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from agent.cli.config import _errors, _try_package
from agent.configuration.schema import Config, MetricsConfig, check_against_profiles
from agent.configuration.settings import resolve
from agent.metrics.exporters import exporter_of
from agent.metrics.page import node_page
from agent.state import Sample
from agent.telemetry.library import LibraryWorker, SourceError
from agent.telemetry.tool import Tool
from modules.verdict import ready
from probes import vendors
from probes.document import Document
from probes.observer import Observer
from probes.readings import Readings
from probes.root import HostRoot
from probes.vendors import families, guards
from probes.vendors.failure import PackageError, exporter_failures
from probes.vendors.profiles import load_catalog
from tests.support.host import PROFILES
from tests.support.vendor_package import CARD, PROFILE, PYPROJECT, READER, add_card, write_package

# Drops `telemetry`: this process fixed the valid source names at import, before the package existed.
PLAIN = PROFILE.partition("telemetry")[0]
CACHES = (
    vendors.packages,
    vendors.sources,
    vendors.apis,
    families._read_all,
    guards._try_import,
    exporter_of,
)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays the package out as pip does, for this process and its workers."""

    def forget():
        for each in CACHES:
            each.cache_clear()
        exporter_failures.clear()
        for name in [name for name in sys.modules if name.startswith("accelnode_acme")]:
            del sys.modules[name]

    def install(changes=None, entry="acme = accelnode_acme"):
        write_package(site := tmp_path / "site", {"profile.yaml": PLAIN, **(changes or {})})
        (site / "accelnode_acme-1.0.dist-info").mkdir()
        (site / "accelnode_acme-1.0.dist-info/entry_points.txt").write_text(f"[accelnode.vendors]\n{entry}\n")
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site))
        forget()

    yield install
    forget()


def decide(host, catalog, **more):
    facts = Observer(HostRoot.open(host.root), catalog.profiles, {}).observe()
    return host.decide(facts=facts, profiles=catalog.profiles, vendor_notes=catalog.notes, **more).state


def test_a_package_built_and_installed_by_pip_adds_a_vendor_and_may_then_break(host, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    write_package(source)
    (source / "pyproject.toml").write_text(PYPROJECT)
    offline = ("--quiet", "--no-index", "--no-build-isolation", "--no-compile", "--disable-pip-version-check")
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    host.add_gpu()
    add_card(host)
    (config := tmp_path / "config.yaml").write_text(
        "vendors: {acme: {replicas: 2}}\nlabels: {families: {acmeOperator: auto, NFD: off}}"
    )
    (tmp_path / "vendors.d").mkdir()
    (tmp_path / "vendors.d/acme.yaml").write_text("name: acme\nslurmFlags: [acme_env]")

    def accelnode(*words):
        command = [sys.executable, "-m", "agent", *words, "--host-root", host.root, "--config", config]
        return subprocess.run(
            command, env={**os.environ, "PYTHONPATH": str(site)}, capture_output=True, text=True
        )

    status = json.loads(accelnode("status", "-o", "json").stdout)
    (card,) = next(each for each in status["vendors"] if each["name"] == "acme")["devices"]
    assert (card["model"], card["readings"]) == ("Anvil", {"temperature": 41})
    assert (status["labels"]["acme.example/count"], status["labels"]["accelnode.io/acme.wait"]) == (
        "1",
        "false",
    )

    (site / "accelnode_acme/labels.yaml").write_text("acmeOperator: [")
    status = json.loads(accelnode("status", "-o", "json").stdout)
    assert [each["name"] for each in status["vendors"]] == ["nvidia"]
    assert not any(key.startswith("feature.node") for key in status["labels"])
    assert "package-unusable" in [each["code"] for each in status["findings"]]


@pytest.mark.parametrize(
    ("changes", "entry", "cause"),
    [
        ({}, "acme = accelnode_gone", "no such package is installed"),
        ({}, "acme = accelnode_acme:Reader", "must name a package"),
        ({}, "nonsense", "entry_points.txt cannot be read"),
        ({}, "nvidia = accelnode_acme", "accelnode already has a vendor named nvidia"),
        ({}, "anvil = accelnode_acme", "profile.yaml:1: name: its entry point is named anvil"),
        ({"profile.yaml": None}, None, "has no profile.yaml"),
        ({"profile.yaml": "name: [acme"}, None, "not valid YAML"),
        ({"health.yaml": "events: [{code: a, pattern: (}]"}, None, "health.yaml:1: events[0]"),
        (
            {"faults.csv": "code,action\n# note\na,explode"},
            None,
            "faults.csv:3: Invalid enum value 'explode'",
        ),
        ({"faults.csv": "code,action,line\na,warn,("}, None, "faults.csv:2: 'line' is not a regular"),
        ({"labels.yaml": "mine: {keys: [nvidia.com/]}"}, None, "covers another family's labels"),
        ({"nvml_library.py": ""}, None, "nvidia already has a source of readings named nvml"),
        ({"cuda_api.py": ""}, None, "nvidia already has a check API named cuda"),
        ({"reader.py": None}, None, "profile.yaml:4: nodes.perDevice[0].path: nothing gives a card's minor"),
        ({"profile.yaml": PLAIN.replace("1bcf", "cabc")}, None, "it takes cards of cambricon"),
        ({"profile.yaml": PLAIN.replace("acme.example/anvil", "nvidia.com/gpu")}, None, "resource of nvidia"),
    ],
)
def test_a_package_that_cannot_be_loaded_is_left_out(install, host, changes, entry, cause):
    install(changes, entry or "acme = accelnode_acme")
    catalog = load_catalog()
    assert catalog.profiles == PROFILES
    (note,) = catalog.notes
    assert cause in note.located
    document = Document("config.yaml", f"vendors: {{{note.vendor.replace('_', '-')}: {{}}}}".encode())
    if entry != "nonsense":
        check_against_profiles(document.decode(Config), catalog.profiles, document)
    (finding,) = decide(host, catalog).diagnosis.findings
    assert (finding.code, cause in finding.evidence) == ("package-unusable", True)


def test_config_check_fails_with_the_cause(install, host):
    install({"faults.csv": "code,action\ncracked,"})
    (error,) = _errors(resolve({"config": os.devnull, "host_root": str(host.root)}))
    assert error.startswith("the package accelnode_acme is not used: ")
    assert "faults.csv:2: " in error


def test_a_package_yields_to_the_users_own_profile_of_its_cards(install, tmp_path):
    install()
    (tmp_path / "mine.yaml").write_text("name: mine\n" + PLAIN.splitlines()[1])
    catalog = load_catalog([tmp_path / "mine.yaml"])
    assert {each.name for each in catalog.profiles} - {each.name for each in PROFILES} == {"mine"}
    assert "it takes cards of mine" in catalog.notes[0].text


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import absent", "importing accelnode_acme.reader failed: ModuleNotFoundError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("Reader = object", "it is no VendorReader"),
        ("Reader.identity = lambda *_: 1 / 0", "Reader.identity failed: ZeroDivisionError"),
        ("Reader.identity = lambda *_: None", "it gave NoneType, and not Identity"),
        ("Reader.identity = lambda *_: Identity(minor='7')", "Expected `int | null`, got `str`"),
        ("Reader.identity = lambda *_: Identity(minor=-1)", "-1 is no minor number"),
        ("Reader.driver = lambda *_: __import__('sys').exit()", "Reader.driver failed: SystemExit"),
        ("Reader.partitions = lambda *_: [1]", "Reader.partitions failed: TypeError"),
        ("Reader.survey = lambda *_: {}['key']", "Reader.survey failed: KeyError"),
        ("Reader.describe = lambda *_: 'fine'", "it gave str, and not Description"),
    ],
)
def test_no_card_is_ready_on_a_broken_reader(install, host, code, cause):
    install({"reader.py": READER + code})
    host.add_gpu()
    add_card(host)
    state = decide(host, load_catalog())
    ready_cards = [v.name for v in state.vendors for each in v.devices if each.verdict.state == "ready"]
    assert ready_cards == ["nvidia"]
    assert len([each for each in state.diagnosis.findings if cause in each.evidence]) == 1


def test_config_check_imports_each_module_in_a_process_of_its_own(install):
    install(
        {
            "reader.py": "print('hello'); import absent",
            "acme_ml_library.py": "",
            "acme_api.py": "import os; os._exit(5)",
        }
    )
    reader, library, api = _try_package("acme")
    assert "No module named 'absent'" in reader
    assert library == "accelnode_acme.acme_ml_library has no Library"
    assert "ended Python with status 5" in api


@pytest.mark.parametrize(
    "body", ["raise SystemExit", "readings.values['power'] = 'hot'", "readings.faults = 1"]
)
def test_a_broken_source_of_files_leaves_the_readings_as_they_were(install, body):
    install({"acme_files_sysfs.py": f"def add_readings(entry, readings): {body}"})
    readings = Readings({"aer_fatal": 0})
    with pytest.raises(PackageError, match=r"acme_files_sysfs\.add_readings failed"):
        vendors.sources()["acme-files"].load().add_readings(None, readings)
    assert readings == Readings({"aer_fatal": 0})


@pytest.mark.parametrize(("printed", "expected"), [(f"{CARD} 250", {"power": 250}), ("nonsense", None)])
def test_a_packages_tool_is_run(install, tmp_path, printed, expected):
    install()
    (program := tmp_path / "acme-smi").write_text(f"#!/bin/sh\necho {printed}")
    program.chmod(0o755)
    tool = Tool(HostRoot.open("/"), vendors.sources()["acme-smi"].load(), str(program), "")
    if expected:
        assert asyncio.run(tool.read([CARD], 1, 30))[CARD].values == expected
    else:
        with pytest.raises(SourceError, match=r"acme_smi_tool\.parse failed: ValueError"):
            asyncio.run(tool.read([CARD], 1, 30))


def test_a_packages_library_is_read_in_the_worker(install):
    async def read():
        worker = LibraryWorker("acme-ml")
        try:
            return (await worker.read("/", "/usr/lib/libacme.so", [CARD], 30))[CARD]
        finally:
            await worker.stop()

    install()
    readings = asyncio.run(read())
    assert readings.values == {"power": 300}
    assert readings.traits["process"] != str(os.getpid())
    assert "accelnode_acme" not in sys.modules


def test_a_broken_check_api_is_no_fault_of_the_card(install):
    install({"acme_api.py": "raise ImportError('no libacme')"})
    command = [sys.executable, "-m", "probes.exercise.worker", "acme"]
    answer = json.loads(subprocess.check_output(command, input=b'["open_card", "0000:01:00.0"]\n'))
    assert answer == {"result": "unknown", "message": "ImportError('no libacme')"}


@pytest.mark.parametrize("labels", [None, "1 / 0", "{'no good': 'a'}"])
def test_a_broken_exporter_costs_only_its_own_names(install, host, labels):
    exporter = "from probes.vendors.exporter import *\nEXPORTER = Exporter(labels=lambda card: {})"
    install({"exporter.py": exporter.format(labels)} if labels else {})
    add_card(host)
    catalog, config = load_catalog(), MetricsConfig(vendor_names=True)
    samples = {"acme": Sample(ready("sampling", ""), {CARD: Readings({"temperature": 41})})}
    state = decide(host, catalog)
    page = node_page(state, outputs={}, samples=samples, read_errors={}, counters=[], config=config, node="n")
    assert b"accelnode_device_temperature_celsius{" in page
    assert (b'acme_heat{node="n"} 41.0' in page) == (not labels)
    findings = decide(host, catalog, exporter_failures=exporter_failures).diagnosis.findings
    assert ("package-failed" in [each.code for each in findings]) == bool(labels)
