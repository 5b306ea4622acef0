"""mig-parted's file and names, whether a layout fits, and the worker that changes a GPU."""

import asyncio
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.maintenance.layout.worker import ask_cards
from probes.document import Document, DocumentError
from probes.layouts import Layout, LayoutError, Survey, SurveyedCard
from probes.vendors.nvidia import mig_config
from probes.vendors.nvidia.mig_placement import arrange, known_profiles
from tests.support import mig
from tests.support.sampling import LIVE, build_library, set_trouble

GPUS = GPU, OTHER = "0001:03:00.0", "0002:03:00.0"
OFF = Layout()


def card(mebibytes, **kind):
    return Survey(OFF, tuple(known_profiles(mebibytes << 20, **{"is_a30": False, **kind}).values()))


H100, A100, A30, T4 = card(81559), card(40960), card(24576, is_a30=True), Survey()
IDS = {id(H100): "2330", id(A100): "20B0", id(A30): "20B7", id(T4): "1EB8"}


def read(text):
    return mig_config.read(Document("mig.yaml", text if isinstance(text, bytes) else text.encode()))


def resolve(name, *surveys, entries=None):
    cards = [
        SurveyedCard(f"gpu{index}", index, f"pci:v000010DEd0000{IDS[id(each)]}sv000010DEsd000016C1bc03", each)
        for index, each in enumerate(surveys)
    ]
    file = read(f"version: v1\nmig-configs: {{{name}: [{entries}]}}") if entries else {}
    wanted = mig_config.resolve(name, file, cards)
    return [str(wanted[each.address]) if each.address in wanted else None for each in cards]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("all-disabled", ["MIG off"] * 4),
        ("all-enabled", ["MIG on, no instance"] * 3 + [None]),
        ("all-1g.10gb", ["7 x 1g.10gb", "4 x 1g.10gb", None, None]),
        ("all-1g.5gb.me", [None, "1 x 1g.5gb+me", None, None]),
        ("all-2g.12gb", [None, None, "2 x 2g.12gb", None]),
        ("all-7g.80gb", ["1 x 7g.80gb", None, None, None]),
        (
            "all-balanced",
            [
                *("2 x 1g.10gb, 1 x 2g.20gb, 1 x 3g.40gb", "2 x 1g.5gb, 1 x 2g.10gb, 1 x 3g.20gb"),
                *("2 x 1g.6gb, 1 x 2g.12gb", None),
            ],
        ),
    ],
)
def test_built_in_names_follow_each_cards_profiles(name, expected):
    assert resolve(name, H100, A100, A30, T4) == expected


@pytest.mark.parametrize("survey", [H100, A100, A30, card(95830), card(143771)])
def test_every_built_in_layout_fits_its_card(survey):
    cards = [SurveyedCard("gpu", 0, "", survey)]
    for name in mig_config.names({}, cards):
        wanted = mig_config.resolve(name, {}, cards)["gpu"]
        assert Counter(each.profile.name for each in arrange(wanted, survey)) == wanted.devices


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ("{devices: all, mig-enabled: true, mig-devices: {}}", ["MIG on, no instance"] * 2 + [None]),
        ("{devices: [1, 7], mig-enabled: false, mig-devices: {}}", [None, "MIG off", None]),
        ("{devices: all, device-filter: '0x20b010de', mig-enabled: false}", [None, "MIG off", None]),
        ("{devices: all, device-filter: '', mig-enabled: false}", ["MIG off"] * 3),
        (
            "{devices: all, mig-enabled: false, "
            "device-filter: ['0x233010DE:0x16C110DE', '0x20B010DE:0x134F10DE']}",
            ["MIG off", None, None],
        ),
        (
            "{devices: all, mig-enabled: false}, "
            "{devices: [0], mig-enabled: true, mig-devices: {3c.3g.40gb: 1, 3g.40gb: 1, 1g.10gb: 0}}",
            ["2 x 3g.40gb", "MIG off", "MIG off"],
        ),
    ],
)
def test_a_file_selects_cards_and_overrides_a_built_in_name(entries, expected):
    assert resolve("all-balanced", H100, A100, T4, entries=entries) == expected


def test_a_name_that_gives_no_card_a_layout_is_refused_with_the_cards():
    with pytest.raises(LayoutError, match=r"for gpu0 \(no MIG\); choose from all-disabled$"):
        resolve("all-1g.10gb", T4)
    with pytest.raises(LayoutError, match="it selects none of gpu0"):
        resolve("mine", H100, entries="{devices: [3], mig-enabled: false}")


@pytest.mark.parametrize(
    ("entry", "error"),
    [
        ("{mig-enabled: false}", "the key 'devices' is required"),
        ("{devices: all}", "the key 'mig-enabled' is required"),
        ("{devices: some, mig-enabled: false}", "'some' is not `all` or a GPU's index"),
        ("{devices: all, mig-enabled: true}", "'mig-devices' is required"),
        ("{devices: all, mig-enabled: false, mig-devices: {1g.5gb: 1}}", "mig-enabled is false"),
        ("{devices: all, mig-enabled: true, mig-devices: {1g.5gb: 0}}", "every count in mig-devices is 0"),
        ("{devices: all, mig-enabled: true, mig-devices: {1g.5gb: -1}}", "from 0 to 64"),
        ("{devices: all, mig-enabled: true, mig-devices: {1g: 1}}", "'1g' is not a MIG profile"),
        ("{devices: all, mig-enable: false}", "did you mean 'mig-enabled'"),
        ("{devices: all, device-filter: [2330], mig-enabled: false}", "such as 0x233010DE"),
    ],
)
def test_a_mistake_is_named_with_its_line(entry, error):
    with pytest.raises(DocumentError, match=rf"^mig.yaml:4: mig-configs.mine\[0\].*{error}"):
        read(f"version: v1\nmig-configs:\n  mine:\n    - {entry}\n")


def test_a_file_as_people_type_it():
    text = "version: v1\nmig-configs:\n  a:\n  - devices: all\n"
    text += "    mig-enabled: true\n    mig-devices: {1g.5gb: 7}\n"
    typed = text.replace("all", "ALL ").replace("1g.5gb", "1G.5GB").replace("\n", "\r\n\r\n")
    assert read(typed.encode("utf-8-sig")) == read(text)


@given(st.text("version:v1 mig-cofs[]{}\n,.0123xgbalde", max_size=60))
def test_any_text_is_read_or_refused(text):
    try:
        layouts = read(f"version: v1\nmig-configs: {text}")
    except DocumentError as error:
        assert str(error).startswith("mig.yaml")  # noqa: PT017
    else:
        assert all(layouts.values())


@pytest.mark.parametrize(
    ("survey", "devices", "cause"),
    [
        (T4, {}, "it has no MIG"),
        (H100, {"1g.5gb": 7}, "it has no profile 1g.5gb, only 1g.10gb, "),
        (H100, {"3c.4g.40gb": 1}, "it has no profile 3c.4g.40gb"),
        (H100, {"1g.10gb": 8}, "it has room for 7 x 1g.10gb, not 8"),
        (H100, {"1g.10gb+me": 2}, "it has room for 1 x 1g.10gb.me, not 2"),
        (H100, {"4g.40gb": 1, "2g.20gb": 2}, "takes 8 compute slices, and it has 7"),
        (H100, {"3g.40gb": 2, "1g.10gb": 1}, "its memory has no place"),  # 7 slices, but 9/8 of the memory
        (A30, {"2g.12gb": 2, "1g.6gb": 1}, "takes 5 compute slices, and it has 4"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_cause(survey, devices, cause):
    with pytest.raises(LayoutError, match=cause):
        arrange(Layout(True, devices), survey)


@given(
    st.dictionaries(
        st.sampled_from([*mig.PROFILES, "1c.3g.40gb", "2c.4g.40gb"]), st.integers(1, 4), max_size=4
    )
)
def test_an_arrangement_has_every_device_and_no_overlap(devices):
    try:
        instances = arrange(Layout(True, devices), H100)
    except LayoutError:
        assert devices
        return
    memory = [at for each in instances for at in range(each.start, each.start + each.profile.size)]
    assert len(memory) == len(set(memory))
    assert all(
        each.start in each.profile.starts and sum(each.computes) <= each.profile.slices for each in instances
    )
    assert sum(len(each.computes) for each in instances) == sum(devices.values())


class Gpus:
    def __init__(self, host, directory, *defines):
        self.library = build_library(directory, "nvml.c", "libnvidia-ml.so.1", *defines)
        self.vendor, self.file = (
            replace(host.observe().vendors[0], library=self.library),
            directory / "trouble",
        )

    def ask(self, wanted=None, trouble="", cards=(GPU,), deadline=60):
        set_trouble(self.library, trouble)
        answers = asyncio.run(ask_cards(LIVE, self.vendor, dict.fromkeys(cards, wanted), deadline))
        return answers if len(cards) > 1 else answers[GPU]


@pytest.fixture
def gpus(host, tmp_path):
    host.add_gpu()
    return Gpus(host, tmp_path)


def test_the_mode_comes_first_and_then_the_instances(gpus):
    wanted = Layout(True, {"1c.3g.40gb": 3, "1g.20gb": 1, "1g.10gb+me": 1, "1g.10gb": 1})
    assert str(gpus.ask(wanted).survey) == "MIG on, no instance"
    assert gpus.ask(wanted).survey.holds(wanted)
    text = mig.layout_file(gpus.file, GPU).read_text()
    assert "gi 6 9 6\n" in text
    assert "ci 6 0 7\n" in text  # the compute profile that has all of a 1g.20gb
    assert (gpus.ask(OFF).survey.holds(OFF), mig.layout_of(gpus.file, GPU)) == (True, None)


def test_a_driver_that_lists_no_profile_with_mig_off_is_planned_for_all_the_same(gpus, host, tmp_path):
    (old := tmp_path / "old").mkdir()
    assert set(Gpus(host, old, "-DDRIVER=525").ask().survey.profiles) == set(gpus.ask().survey.profiles)


def test_each_refusal_of_the_driver_is_reported_with_the_cards_present_layout(gpus):
    def outcome(wanted, trouble):
        answer = gpus.ask(wanted, trouble)
        return answer.trouble, str(answer.survey), answer.message.partition(":")[0]

    small = Layout(True, {"1g.10gb": 7})
    assert outcome(small, "mig-needs-reset")[:2] == ("needs-reboot", "MIG off (on after a reboot)")
    assert outcome(OFF, "mig-needs-reset") == (None, "MIG off", "")  # cancels the pending mode
    mig.set_layout(gpus.file, GPU, "3g.40gb")
    assert outcome(small, "mig-busy") == ("in-use", "1 x 3g.40gb", "removing its instances")
    assert outcome(small, "CreateComputeInstance=999") == (
        "error",
        "MIG on, no instance, 1 empty",
        "creating a 1g.10gb",
    )
    assert outcome(small, "") == (None, "7 x 1g.10gb", "")


def test_another_client_of_nvml_keeps_the_mode_from_changing(gpus):
    program = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(flush=True); input()"
    command = [sys.executable, "-c", program, gpus.library.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        assert gpus.ask(Layout(True)).trouble == "in-use"
        client.communicate(b"\n")
    assert gpus.ask(Layout(True)).survey.holds(Layout(True))


def test_a_card_that_crashes_the_library_or_is_lost_costs_only_its_own_answer(gpus):
    for trouble, said in (("crash", "Segmentation fault"), ("lost", "GPU is lost")):
        answers = gpus.ask(None, f"{trouble}@{GPU} no-mig@{OTHER}", GPUS)
        assert (answers[GPU].survey, said in answers[GPU].message) == (None, True), answers
        assert str(answers[OTHER].survey) == "no MIG"
    assert "did not answer in 0.5 s" in gpus.ask(None, "hang", deadline=0.5).message
