"""A user's profiles: those that cannot work, those in place of a shipped one, and those that are deleted."""

import re
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.cli.config import _errors
from agent.configuration.settings import resolve
from agent.metrics.counter_fields import FieldsFile
from agent.snapshot.settings_files import stored_profiles
from probes.document import Document, DocumentError
from probes.fault_rules import HealthRules
from probes.fault_table import table_of
from probes.incidents import leading_text
from probes.profile import Match, Pci, Profile
from probes.shipped import read_shipped
from probes.vendors import PROFILE, files_named
from probes.vendors.clashes import shared_cards, shared_resource
from probes.vendors.families import Family
from probes.vendors.mistakes import mistakes_of, undeclared_names
from probes.vendors.profiles import load_catalog, reader_for
from probes.vendors.rdma_stacks import RdmaStack
from probes.vendors.reader import VendorReader
from tests.support.host import PROFILES

NEC = "name: nec\npci: {vendor: 1bcf, match: [{role: accelerator, classes: [0b40]}]}\n"
GPUS = "name: mine\npci: {vendor: 10de, match: [{role: accelerator, classes: ['03'], devices: [20b0]}]}\n"
EFA = "pci: {vendor: 1d0f, match: [{role: nic, classes: ['02'], devices: ['efa?']}]}\n"


@pytest.fixture
def settings(host, tmp_path):
    def settings(*profiles, config="{}"):
        (directory := tmp_path / "etc/vendors.d").mkdir(parents=True, exist_ok=True)
        for old in directory.iterdir():
            old.unlink()
        for index, text in enumerate(profiles):
            (directory / f"{index}.yaml").write_text(text)
        (tmp_path / "etc/config.yaml").write_text(config)
        return resolve({"config": str(tmp_path / "etc/config.yaml"), "host_root": str(host.root)})

    return settings


def decide(host, settings):
    more = {"profiles": settings.profiles, "vendor_notes": settings.vendor_notes}
    return host.decide(settings.config_text.data.decode(), facts=settings.observer().observe(), **more)


def codes(decision):
    return [each.code for each in decision.state.diagnosis.findings]


def add_ve(host):
    host.function("0000:01:00.0", "1bcf:001c", "0b4000", driver="ve")
    host.load("ve")
    host.write("/dev/ve")
    return NEC + "driver: {modules: [{names: [ve]}]}\nnodes: {perDevice: [{path: /dev/ve}]}\n"


def test_the_shipped_profiles_pass_the_checks_that_a_start_leaves_out():
    kinds = {PROFILE: Profile, "health.yaml": HealthRules, "labels.yaml": dict[str, Family]}
    for name, kind in (kinds | {"rdma_stack.yaml": RdmaStack, "counter_fields.yaml": FieldsFile}).items():
        for path in map(Path, files_named(name).values()):
            assert Document.read(path).decode(kind) == read_shipped(path, kind)
    for index, profile in enumerate(PROFILES):
        reads = profile.name in files_named("reader.py")
        assert [*undeclared_names(profile), *mistakes_of(profile, has_reader=reads, reads_minor=reads)] == []
        assert not any(shared_cards(profile, p) or shared_resource(profile, p) for p in PROFILES[:index])


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (
            "nodes: {perDevice: [{path: '/dev/ve{minor}'}]}",
            "nodes.perDevice[0].path: nothing gives a card's minor",
        ),
        ("resource: {name: a.b/c, env: {VE: '{minor}'}}", "resource.env.VE: nothing gives a card's minor"),
        ("nodes: {perDevice: [{path: '/dev/{name}'}]}", "nodes.perDevice[0].path: nothing fills {name}"),
        ("nodes: {shared: [{path: '/dev/ve{minor}'}]}", "nodes.shared[0].path: a shared node is no card's"),
        ("nodes: {perDevice: [{path: /dev/ve*}]}", "nodes.perDevice[0].path: only a shared node"),
        ("nodes: {perPartition: [{path: /dev/ve}]}", "nodes.perPartition: only a reader"),
        ("attributes: {slot: {}}", "attributes.slot: no reader or source gives it"),
        ("labels: {vendor: {a.b/c: '{memory}'}}", "labels.vendor.a.b/c: nothing fills {memory}"),
        ("telemetry: {source: nvml}", "telemetry.source: nvml calls a library"),
        ("telemetry: {source: mx-smi}", "telemetry.source: mx-smi runs a program"),
        ("telemetry: {sysfs: nvml}", "telemetry.sysfs: nvml does not read files"),
        ("check: {api: hip}", "check.api: hip calls a library"),
        (
            "gpudirect: {ownRoute: {attribute: a, accelerators: {}, remedy: b}}",
            "attribute: a is not declared",
        ),
        ("countedLabels: [a.b/c]", "countedLabels[0]: a.b/c is not under"),
        ("resource: {name: a.b/c, id: card}", "resource.id: every card would have this id"),
    ],
)
def test_a_profile_that_cannot_work_fails_the_check_and_stops_no_agent(host, settings, line, error):
    resolved = settings(NEC + line, "name: nec\nslurmFlags: [a]")
    assert any(re.search(rf"/0\.yaml:3: .*{re.escape(error)}", each) for each in _errors(resolved))
    assert "profile-mistake" in codes(decide(host, resolved))


def test_a_placeholder_must_be_declared_in_one_of_a_vendors_files(settings):
    uses = NEC + "resource: {name: a.b/c, env: {VE: '{slot}'}}"
    with pytest.raises(DocumentError, match=r"0\.yaml:3: resource.env.VE: \{slot\} is not declared"):
        settings(uses)
    assert _errors(settings(uses, "name: nec\nattributes: {slot: {file: slot}}")) == []


def test_an_overlay_has_a_minor_number_only_if_the_reader_gives_one(settings):
    overlay = "resource: {env: {CARD: '{minor}'}}"
    (error,) = _errors(settings(f"name: nvidia\n{overlay}", f"name: hygon\n{overlay}"))
    assert "1.yaml:2" in error


@pytest.mark.parametrize(
    ("more", "config", "owner"),
    [
        ("", "{}", "nvidia"),
        ("", "vendors: {nvidia: {enabled: false}}", "mine"),
        ("replaces: nvidia", "{}", "mine"),
    ],
)
def test_a_card_has_one_vendor(host, settings, more, config, owner):
    host.add_gpu()
    resolved = settings(GPUS + more, config=config)
    assert [device.vendor for device in resolved.observer().observe().devices] == [owner]
    expected = "0.yaml:2: pci.match[0]: it takes cards of nvidia, such as 10de:20b0"
    assert [expected in each for each in _errors(resolved)] == ([] if more else [True])


_IDS = st.lists(st.text("01?", min_size=2, max_size=2).map("00".__add__), max_size=3).map(tuple)


@given(_IDS, _IDS, _IDS, _IDS)
def test_two_matches_clash_exactly_if_a_card_fits_both(first, not_first, second, not_second):
    one, other = (
        Profile("a", Pci("1bcf", (Match(role="nic", classes=("02",), devices=ids, except_devices=less),)))
        for ids, less in ((first, not_first), (second, not_second))
    )
    cards = (f"00{a}{b}" for a in "012" for b in "012")
    assert bool(shared_cards(one, other)) == any(
        one.role_of("02", c) and other.role_of("02", c) for c in cards
    )


@pytest.mark.parametrize(
    "text", ["name: efa\n" + EFA, "name: aws\n" + EFA, NEC + "resource: {name: vpc.amazonaws.com/efa}"]
)
def test_a_complete_profile_takes_the_place_of_a_newer_shipped_one(host, settings, tmp_path, text):
    resolved, written = settings(text), Document("", text.encode()).decode(Profile)
    (own,) = (each for each in resolved.profiles if each.name in ("efa", written.name))
    assert own == replace(written, standalone=True)
    assert (type(reader_for(own)), table_of(own)) == (VendorReader, table_of(None))
    assert _errors(resolved) == []
    (finding,) = decide(host, resolved).state.diagnosis.findings
    assert (finding.code, finding.severity, finding.subject) == ("profile-replaced", "info", own.name)

    (stored,) = stored_profiles(resolved.profiles)
    (tmp_path / "stored.yaml").write_bytes(msgspec.yaml.encode(stored))
    again = load_catalog([tmp_path / "stored.yaml"])
    assert (again.profiles, again.notes[0].text) == (resolved.profiles, finding.evidence)


def test_a_partial_profile_with_a_shipped_name_is_an_overlay(settings):
    resolved = settings("name: efa\nslurmFlags: [a]")
    before, after = (next(p for p in some if p.name == "efa") for some in (PROFILES, resolved.profiles))
    assert (after, resolved.vendor_notes) == (replace(before, slurm_flags=("a",)), ())


@pytest.mark.parametrize(
    "config",
    [
        "rdma: {pools: [{resourceName: vpc.amazonaws.com/efa}]}",
        "rdma: {sriov: [{resourceName: vpc.amazonaws.com/efa}]}",
        "vendors: {hygon: {resourceName: vpc.amazonaws.com/efa}}",
    ],
)
def test_a_newer_vendor_gives_up_a_resource_name_that_the_configuration_has(host, settings, config):
    host.function("0000:01:00.0", "1d0f:efa1", "020000", driver="efa")
    decision = decide(host, settings(config=config))
    assert decision.state.facts.vendors[0].profile.resource is None
    assert "resource-taken" in codes(decision)


def test_a_name_by_device_is_its_vendors(settings):
    with pytest.raises(DocumentError, match=r"a\.b/big is already the resource of nec"):
        settings(
            NEC + "resource: {name: a.b/c, nameByDevice: {001c: a.b/big}}",
            config="vendors: {hygon: {resourceName: a.b/big}}",
        )


def test_a_vendors_name_alone_opts_in(settings):
    resolved = settings(config="vendors:\n  broadcom:\n")
    assert (list(resolved.config.vendors), _errors(resolved)) == (["broadcom"], [])


def test_a_deleted_profile_leaves_nothing_behind(host, settings):
    host.add_gpu()
    alone = decide(host, settings()).state
    own = add_ve(host) + "resource: {name: nec.com/ve}\nlabels: {vendor: {nec.com/ve: 'true'}}"
    before = decide(host, settings(own)).state
    assert before.specs["nec"]
    assert before.labels["vendor"] == {"nec.com/ve": "true"}
    after = decide(host, settings())
    assert (after.state.missing, after.changes, after.state.specs["nec"]) == ({}, (), None)
    assert (after.state.labels, after.state.vendors) == (alone.labels, alone.vendors)


def test_a_program_is_delivered_or_a_finding_says_why_not(host, settings):
    own = add_ve(host) + "container: {programs: [ve-smi, ve-top], optionalPrograms: [ve-ps, ve-gdb]}"
    host.write("/usr/local/sbin/ve-smi", "#!/bin/sh")
    host.write("/usr/bin/ve-ps", "#!/bin/sh")
    state = decide(host, settings(own)).state
    assert {"/usr/bin/ve-smi", "/usr/bin/ve-ps"} <= {m.container_path for m in state.specs["nec"].mounts}
    (finding,) = (each for each in state.diagnosis.findings if each.code == "program-missing")
    assert finding.evidence.startswith("containers do not get ve-top: it is in none of /usr/bin")


def test_a_nics_program_and_one_that_no_runtime_brings_have_a_finding_too(host, settings):
    host.add_nic()
    host.write("/usr/bin/ve-smi", "#!/bin/sh")
    profiles = add_ve(host) + "container: {programs: ve-smi}", "name: mellanox\ncontainer: {programs: ibstat}"
    state = decide(host, settings(*profiles, config="allocation: {delivery: runtime}")).state
    subjects = [each.subject for each in state.diagnosis.findings if each.code == "program-missing"]
    assert subjects == ["mellanox", "nec"]


def test_an_overlays_list_of_programs_replaces_the_shipped_one(settings):
    nvidia = next(
        p for p in settings("name: nvidia\ncontainer: {programs: []}").profiles if p.name == "nvidia"
    )
    assert nvidia.container.programs == nvidia.container.optional_programs == ()


_PIECES = [
    "abc",
    "a",
    "b?",
    "c*",
    "a+",
    "b{0,2}",
    "|",
    "(abc|b)",
    "(?:bca)?",
    "[]a(]",
    r"\(",
    r"\x61",
    "(?i:ABC)",
    ".",
]


@given(st.data(), st.lists(st.sampled_from(_PIECES), max_size=6).map("".join))
def test_the_words_that_pick_a_kernel_lines_pattern_start_every_match(data, pattern):
    line = data.draw(st.from_regex(pattern, fullmatch=True, alphabet="abcABC(]"))
    assert line.startswith(leading_text(pattern))
