"""What a profile without a reader can define: a card's minor numbers, chips, id, variables and labels."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.kubelet.preference import choose
from agent.local.cdi import spec_json
from agent.persistence.memory import Claim
from agent.slurm import gres
from agent.state import Holding
from probes.attributes import minors_in
from tests.support.allocation import KUBELET, answer, env, findings, nodes, offer_of, usable
from tests.support.amd import add_instinct
from tests.support.host import uuid_of
from tests.support.profiles import OwnProfiles

ANVIL = "acme.example/anvil"
PROFILE = """
name: acme
pci:
  vendor: 1bcf
  match:
    - {role: accelerator, classes: [12], exceptSubsystems: [40??]}
    - {role: accelerator, classes: ["03"], optIn: true}
driver: {modules: [{names: [acme]}]}
attributes:
  minor: {file: chips, pattern: "chip ([0-9]+)"}
  slot: {file: slot}
  size: {file: info/size}
nodes:
  shared:
    - {path: /dev/acme_ctl}
    - {path: /dev/acme_ctl_docker, containerPath: /dev/acme_ctl, required: false}
    - {path: /dev/acme-mem/*, required: false}
  perDevice: [{path: "/dev/acme{minor}"}]
resource:
  name: acme.example/anvil
  nameByDevice: {"002?": acme.example/hammer}
  id: "{resource}-{minor}"
  env: {CHIPS: "{minor}", SIZES: "{size}"}
  partialEnv: {SLOTS: "{slot}"}
labels: {vendor: {acme.example/size: "{size}", acme.example/slot: "{slot}"}}
countedLabels: [acme.example/size]
"""


def add(host, bus, *chips, ids="1bcf:0010", kind="120000", **files):
    host.load("acme")
    host.write("/dev/acme_ctl")
    for chip in chips:
        host.write(f"/dev/acme{chip}")
    listing = "\n".join(f"chip {chip}" for chip in chips)
    return host.function(f"0000:{bus}:00.0", ids, kind, driver="acme", chips=listing, **files)


@pytest.fixture
def acme(host):
    return OwnProfiles(host, PROFILE)


def test_numbers_and_variables_come_from_sysfs_and_not_from_the_bus(host, acme):
    add(host, "01", 1, slot=5, **{"info/size": "64G"})
    add(host, "c1", 0, slot=2, **{"info/size": "64G"})
    state = acme.state()
    assert usable(state) == {ANVIL: ["anvil-1", "anvil-0"]}
    one = answer(state, ANVIL, "anvil-0")
    assert (nodes(one), env(one)) == ({"acme0", "acme_ctl"}, {"CHIPS": "0", "SIZES": "64G", "SLOTS": "2"})
    assert env(answer(state, ANVIL, "anvil-0", "anvil-1")) == {"CHIPS": "0,1", "SIZES": "64G"}
    assert state.labels["vendor"] == {"acme.example/size": "64G"}


def test_a_variable_that_cannot_be_filled_is_left_out(host, acme):
    add(host, "01", 0, **{"info/size": "{minor}"})
    add(host, "02", 1)
    state = acme.state()
    assert env(answer(state, ANVIL, "anvil-0")) == {"CHIPS": "0", "SIZES": "{minor}"}
    assert env(answer(state, ANVIL, "anvil-0", "anvil-1")) == {"CHIPS": "0,1"}


def test_no_pod_gets_the_word_none(host):
    add(host, "01", 0)
    text = "name: acme\npci: {vendor: 1bcf, match: [{role: accelerator, classes: [12]}]}\n"
    text += "driver: {modules: [{names: [acme]}]}\n"
    text += "resource: {name: acme.example/anvil, env: {A: '{minor}', B: b}}"
    state = OwnProfiles(host, text).state("vendors: {acme: {deviceNodes: {'01:00.0': [/dev/acme0]}}}")
    assert env(answer(state, ANVIL, "0000:01:00.0")) == {"B": "b"}


def test_cards_that_differ_are_counted_by_value(host, acme):
    for number, size in enumerate(("64G", "64G", "32 G")):
        add(host, f"0{number}", number, **{"info/size": size})
    assert acme.state().labels["vendor"] == {"acme.example/size.64G": "2", "acme.example/size.32-G": "1"}


def test_chips_are_offered_singly_and_preferred_together(host, acme):
    add(host, "01", 2, 3)
    add(host, "02", 0, 1)
    add(host, "03", 4, ids="1bcf:0021")
    state = acme.state()
    assert usable(state) == {
        ANVIL: ["anvil-2", "anvil-3", "anvil-0", "anvil-1"],
        "acme.example/hammer": ["hammer-4"],
    }
    assert nodes(answer(state, ANVIL, "anvil-3")) == {"acme3", "acme_ctl"}
    free = ["anvil-0", "anvil-2", "anvil-3"]
    assert choose(offer_of(state, ANVIL), free, [], 2) == ["anvil-2", "anvil-3"]
    assert choose(offer_of(state, ANVIL), free, [], 1) == ["anvil-0"]
    devices = spec_json(state.specs["acme"])["devices"]
    given_by = {d["name"]: [node["path"] for node in d["containerEdits"]["deviceNodes"]] for d in devices}
    assert len(given_by) == len(devices)
    assert given_by["anvil-2"] == given_by["2"] == ["/dev/acme2"]
    assert (given_by["4"], given_by["0000:01:00.0"]) == (["/dev/acme4"], ["/dev/acme2", "/dev/acme3"])


def test_chips_stay_listed_while_their_card_is_away(host, acme):
    path = add(host, "01", 2, 3, ids="1bcf:0021")
    add(host, "02", 0)
    acme.state()
    for step in (f"{path}/driver", "/sys/bus/pci/devices/0000:01:00.0"):
        host.remove(step)
        listed = offer_of(acme.state(), "acme.example/hammer").devices
        assert {name: each.healthy for name, each in listed.items()} == {"hammer-2": False, "hammer-3": False}


def test_a_number_goes_to_the_card_that_has_it_now(host, acme):
    add(host, "01", 0)
    add(host, "02", 1)
    acme.state()
    host.remove("/sys/bus/pci/devices/0000:02:00.0")
    host.boot("second")
    add(host, "01", 1)
    assert offer_of(acme.state(), ANVIL).devices["anvil-1"].card == "0000:01:00.0"


def test_a_claim_gets_one_chip_and_its_variables(host, acme):
    add(host, "01", 2, 3, slot=7)
    names = list(acme.state("allocation: {mode: dra}").claimable)
    assert names == ["acme-0000-01-00-0", "acme-0000-01-00-0-1"]
    host.memory.claims["uid"] = Claim("team", "job", {names[1]: ("card",)})
    state = acme.state("allocation: {mode: dra}")
    assert state.claimable[names[1]].cdi_name == "accelnode.io/acme=anvil-3"
    assert state.specs["claim"].devices[0].env == {"ACCELNODE_CLAIM": "job", "CHIPS": "3", "SLOTS": "7"}
    assert acme.state().components["acme.device-plugin"].reason == "mode-change"


def test_a_directory_of_nodes_and_another_path_in_the_container(host, acme):
    add(host, "01", 0)
    for name in ("acme_ctl_docker", "acme-mem/a", "acme-mem/b"):
        host.write(f"/dev/{name}")
    state = acme.state()
    paths = {each.container_path: each.host_path for each in answer(state, ANVIL, "anvil-0").devices}
    assert paths.pop("/dev/acme_ctl") == "/dev/acme_ctl_docker"
    assert set(paths) == set(paths.values()) == {"/dev/acme0", "/dev/acme-mem/a", "/dev/acme-mem/b"}
    first = spec_json(state.specs["acme"])["containerEdits"]["deviceNodes"][0]
    assert (first["path"], first["hostPath"]) == ("/dev/acme_ctl", "/dev/acme_ctl_docker")


def test_opt_in_devices_count_only_when_included_and_are_not_missing_afterwards(host, acme):
    add(host, "01", 0, kind="030000")
    add(host, "02", 1, ids="1bcf:0011", modalias="pci:v00001BCFd00000011sv00001BCFsd0000400Abc12sc00i00")
    state = acme.state()
    assert (state.vendors, state.findings) == ((), ())
    assert usable(acme.state("vendors: {acme: {include: ['0010', '02:00.0']}}")) == {
        ANVIL: ["anvil-0", "anvil-1"]
    }
    assert "card-missing" not in findings(acme.state())


@given(st.text() | st.lists(st.integers(0, 10**8).map(str)).map(" ".join))
def test_minors_are_distinct_small_numbers_or_none(text):
    minors = minors_in(text)
    assert len(set(minors)) == len(minors) <= 64
    assert not minors or set(minors) == set(map(int, text.split()))


def test_two_cards_with_one_number_go_to_no_pod(host, acme):
    for bus, number in (("01", 0), ("02", 0), ("03", 1)):
        add(host, bus, number)
    state = acme.state()
    assert (usable(state), state.components["acme.driver"].reason) == (
        {ANVIL: ["anvil-1"]},
        "nodes-ambiguous",
    )


def test_slurm_gets_a_line_for_each_chip(host, acme):
    add(host, "01", 2, 3)
    lines = [(each.files, each.links) for each in gres.resources(acme.state(), [], {})]
    assert lines == [(("/dev/acme2",), (-1, 1)), (("/dev/acme3",), (1, -1))]


def test_all_by_modalias_accepts_a_renamed_module_that_drives_the_card(host):
    path = add(host, "01", 0)
    host.unload("acme")
    host.load("acme_next")
    host.link("/sys/bus/pci/drivers/acme/module", "/sys/module/acme_next")
    assert (host.root / path.lstrip("/") / "driver/module").is_symlink()
    for more, reason in (("", "not-installed"), ("name: acme\ndriver: {allByModalias: true}", "verified")):
        assert OwnProfiles(host, PROFILE, more or PROFILE).state().components["acme.driver"].reason == reason


def test_listed_nodes_give_the_numbers_too(host, acme):
    for bus in ("01", "02"):
        add(host, bus, 0)
    host.write("/dev/acme1")
    state = acme.state("vendors: {acme: {deviceNodes: {'01:00.0': [/dev/acme0], '02:00.0': [/dev/acme1]}}}")
    one = answer(state, ANVIL, "anvil-1")
    assert (nodes(one), env(one)) == ({"acme1", "acme_ctl"}, {"CHIPS": "1"})


def test_an_id_beats_another_cards_number_in_the_cdi_spec(host):
    add(host, "01", 1, slot=0)
    add(host, "02", 0, slot=1)
    spec = OwnProfiles(host, PROFILE, "name: acme\nresource: {id: '{slot}'}").state().specs["acme"]
    assert [(each.names, each.nodes) for each in spec.devices] == [
        (("0000:01:00.0", "0"), ("/dev/acme1",)),
        (("0000:02:00.0", "1"), ("/dev/acme0",)),
    ]


def test_a_serial_that_two_cards_share_is_no_id_and_an_id_in_use_stays(host):
    own = OwnProfiles(
        host, PROFILE, "name: acme\nattributes: {uuid: {file: serial}}\nresource: {id: '{uuid}'}"
    )
    add(host, "01", 0, serial="0000")
    add(host, "02", 1, serial="0000")
    assert usable(own.state()) == {ANVIL: ["0000:01:00.0", "0000:02:00.0"]}
    add(host, "01", 0, serial="A1")
    add(host, "02", 1, serial="A2")
    kubelet = replace(KUBELET, holdings=(Holding(ANVIL, ("0000:01:00.0",)),))
    assert usable(own.state(kubelet=kubelet)) == {ANVIL: ["0000:01:00.0", "A2"]}
    assert usable(own.state()) == {ANVIL: ["A1", "A2"]}


def test_a_container_never_has_all_cards_beside_an_excluded_one(host, acme):
    add(host, "01", 0, slot=4)
    add(host, "02", 1, slot=5)
    assert (
        env(answer(acme.state("vendors: {acme: {exclude: ['02:00.0']}}"), ANVIL, "anvil-0"))["SLOTS"] == "4"
    )


def test_slurm_gives_two_vendors_gpus_two_names(host):
    host.add_gpu()
    add(host, "01", 0)
    own = OwnProfiles(host, PROFILE, "name: acme\nreplaceable: true\nresource: {name: acme.example/gpu}")
    assert [each.name for each in gres.resources(own.state(), [], {})] == ["acme", "gpu"]


def test_a_card_without_a_number_says_where_it_was_sought_under_its_own_resource(host, acme):
    add(host, "01", ids="1bcf:0021")
    state = acme.state()
    finding = findings(state)["nodes-missing"]
    assert (finding.evidence.endswith("not found in chips"), "deviceNodes" in finding.remedy) == (True, True)
    assert [each.name for each in state.diagnosis.resources] == ["acme.example/hammer"]


def test_two_gpus_to_which_the_driver_gives_one_minor_go_to_no_pod(host):
    host.add_gpu("0000:01:00.0", 0)
    host.add_gpu("0000:02:00.0", 1)
    host.nvidia_gpu("0000:02:00.0", 0, "A100", uuid_of(1))
    assert host.decide().state.components["nvidia.driver"].reason == "nodes-ambiguous"


def test_a_profile_for_radeons_leaves_the_instincts_to_amd(host):
    add_instinct(host)
    add(host, "01", 0, ids="1002:744c", kind="030000")
    own = OwnProfiles(
        host, "name: radeon\npci: {vendor: 1002, match: [{role: accelerator, classes: ['0300']}]}"
    )
    for config in ("", "vendors: {amd: {include: ['744c']}}"):
        assert [each.vendor for each in own.state(config).facts.devices] == ["radeon", "amd"]
