import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.configuration.schema import Config
from probes.document import Document, DocumentError
from probes.profile import CdiHooks, Profile
from probes.text_files import decode_text
from probes.vendors import load_profiles
from tests.support.host import parse_config

CLEAN = """\
allocation:
  mode: off
vendors:
  nvidia:
    enabled: false
    exclude: [0000:3b:00.0]
"""


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n\t\n \t\xa0\x0c\n").encode(),
        CLEAN.replace(" ", "\xa0").encode("utf-16"),
        f"---\n{CLEAN}---\n".encode(),
        f"---\n---\n{CLEAN}...\n---\n# the end\n".encode(),
        CLEAN.upper().encode(),
        CLEAN.replace("\n", " \t\n\n").encode(),
        CLEAN.replace(" ", "\xa0").encode(),
        CLEAN.replace("false", "no").replace("[0000:3b:00.0]", "' 0000:3B:00.0 '").encode(),
        (CLEAN + "  hygon:\nlabels:\n").encode(),
    ],
)
def test_a_file_as_people_type_it_reads_as_the_clean_one(data):
    config = Document("config.yaml", data).decode(Config)
    assert config == parse_config(CLEAN)
    assert (config.allocation.mode, config.vendors["nvidia"].exclude) == ("off", ("0000:3b:00.0",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nvendor: {}", "config.yaml:2: vendor: unknown key; did you mean 'vendors'?"),
        (
            "vendors:\n  nvidia:\n    resource_name: a/b",
            ":3: vendors.nvidia.resource_name: unknown key; did you mean",
        ),
        ("allocation: {mode: device_plugin}", "allocation.mode: unknown value 'device_plugin'; did you mean"),
        ("listen: a\nListen: b", ":2: listen: given twice"),
        ("vendors: {nvidia: {replicas: 0}}", "replicas: '0' is not a whole number from 1 to 1000"),
        ("vendors: {nvidia: {enabled: maybe}}", "'maybe' is not true or false"),
        ("vendors: {nvidia: {exclude: [first]}}", "exclude[0]: 'first' is not a PCI address or a UUID"),
        ("vendors: {nvidia: {resourceName: gpu}}", "is not an extended resource name"),
        ("vendors: {nvidia: {driverRoot: /a/../b}}", "is not an absolute path"),
        ("vendors: {nvidia: {moduleParameters: {nvidia: {a: 'x y'}}}}", "no spaces or quotes"),
        ("vendors: [nvidia]", "vendors: expected `key: value` lines"),
        ("listen: [a]", "expected a single value"),
        ("labels:\n\tgraceSeconds: 1", ":2: not valid YAML: indent with spaces"),
        ("listen: a\n---\nlisten: b", ":3: not valid YAML: a second document"),
        ("vendors: {nvidia: {<<: [a]}}", "vendors.nvidia: expected `key: value` lines"),
        ("vendors:\n  nvidia:\n    <<: {replica: 2}", ":3: vendors.nvidia.replica: unknown key"),
        ("vendors: {nvidia: {<<: {replicas: 2, replicas: 3}}}", "replicas: given twice"),
        ('"\\e[2J": 1', "\ufffd1b[2J: unknown key"),
        ("? " + "k" * 200_000 + "\n: 1", "k" * 200 + "...: unknown key"),
        ("a: " + "[" * 100, "nested deeper than the limit of 16"),
        ("#" * 300_000, "larger than the limit of 256 KiB"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_name_the_file_the_place_and_the_cause(text, message):
    with pytest.raises(DocumentError) as error:
        parse_config(text)
    assert str(error.value).startswith("config.yaml")
    assert message in str(error.value)


def test_aliases_cannot_multiply_a_small_file():
    parameters = ", ".join(f"p{index}: 1" for index in range(1000))
    modules = ", ".join(f"m{index}: *p" for index in range(1000))
    with pytest.raises(DocumentError, match="more than the limit"):
        parse_config(f"vendors: {{nvidia: {{moduleParameters: {{m: &p {{{parameters}}}, {modules}}}}}}}")


def profile(text):
    return Document("x.yaml", f"name: x\npci: {{vendor: 1bcf, match: []}}\n{text}".encode()).decode(Profile)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"a\xa0b"', "a\xa0b"),
        ("&x\xa0'é😀\xa0b'\xa0#\xa0it's", "é😀\xa0b"),
        ('"a\\ \n\xa0\xa0\xa0b"', "a  b"),
        ("it's\xa0b", "it's b"),
        (">\n\xa0\xa0\xa0a \t\n\xa0\xa0\xa0b", "a b"),
    ],
)
def test_only_a_quoted_value_keeps_its_odd_spaces(written, value):
    assert profile(f"# é😀\nmodels:\n\xa00001:\xa0{written}").models == {"0001": value}


@given(st.text("a \xa0\t#'\"\\:é", max_size=8).map("<{}>".format))
def test_any_quoted_value_is_read_as_written(value):
    written = json.dumps(value, ensure_ascii=False)
    assert profile(f"models:\t\n\t\n\xa00001:\xa0{written}\xa0").models == {"0001": value}


def test_decode_text_gives_plain_line_ends_and_spaces():
    assert decode_text("f", "a\xa0b\r\nc\rd".encode("utf-16")) == "a b\nc\nd"


def test_a_merged_key_yields_to_the_mappings_own_and_to_earlier_merges():
    vendors = parse_config("""
        vendors:
          nvidia: &a {replicas: 2, peermem: false}
          hygon: &b {<<: *a, Replicas: 3, enabled: false}
          cambricon: {<<: [*b, *a]}
          moffett: &c {peermem: true, <<: [*a, *c]}
          <<: {NVIDIA: {replicas: 9}, mellanox: *a}
    """).vendors
    assert {name: (each.replicas, each.peermem, each.enabled) for name, each in vendors.items()} == {
        "nvidia": (2, False, True),
        "hygon": (3, False, False),
        "cambricon": (3, False, False),
        "moffett": (2, True, True),
        "mellanox": (2, False, True),
    }


def test_peek_sees_a_merged_key():
    assert Document("x.yaml", b"<<: {name: hygon}").peek("name") == "hygon"


MERGES = "".join(f"m{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}, " for n in range(300))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (f"vendors: {{nvidia: {{moduleParameters: {{m: &a0 {{p: 1}}, {MERGES}}}}}}}", "50000 values"),
        (
            "rdma: {pools: [&a {resourceName: a/b, selectors: {drivers: ["
            + "~," * 999
            + "]}}"
            + ",*a" * 99
            + "]}",
            "50000 values",
        ),
        (
            "rdma: {pools: {resourceName: a/b, selectors: {drivers: [&a "
            + "a" * 99_000
            + ",*a" * 99
            + "]}}}",
            "8 MiB",
        ),
    ],
    ids=["merges", "nulls", "long value"],
)
def test_the_limits_hold_for_the_expanded_file(text, limit):
    with pytest.raises(DocumentError, match=f"more than the limit of {limit}"):
        parse_config(text)


def test_an_id_may_be_written_as_sysfs_has_it():
    text = b"name: x\npci: {vendor: 0x15B3, match: {role: nic, classes: 0x0207, devices: 0x10??}}\n"
    found = Document("x.yaml", text + b"models: {0x1021: A}").decode(Profile)
    assert (found.pci.vendor, found.role_of("020700", "1021"), found.models) == ("15b3", "nic", {"1021": "A"})


def test_a_list_of_names_needs_no_brackets():
    assert profile("driver:\n  binds: a, mlx[4,5]_core, My Card").driver.binds == (
        "a",
        "mlx[4,5]_core",
        "My Card",
    )


@pytest.mark.parametrize("pattern", ["(" * 5000, "a{99999999999999}"], ids=["deep", "count"])
def test_a_pattern_that_cannot_be_compiled_is_an_error(pattern):
    with pytest.raises(DocumentError, match=r"x\.yaml:3: .* not a regular expression"):
        profile(f"health: {{events: {{code: a, pattern: '{pattern}'}}}}")


WORDS = [
    "<<:",
    "---",
    "\xa0",
    "'",
    *CLEAN.split(),
    "replicas:",
    "labels:",
    "families:",
    "\n",
    "\n  ",
    "\n    ",
    "- ",
    "&a",
    "*a",
    "{",
    "}",
    "?",
    "~",
]


@given(st.lists(st.sampled_from(WORDS)).map(lambda words: " ".join(words).encode()) | st.binary())
def test_any_input_is_a_config_or_a_clear_error(data):
    with contextlib.suppress(DocumentError):
        assert isinstance(Document("config.yaml", data).decode(Config), Config)


def test_a_user_profile_merges_over_the_shipped_one(tmp_path):
    (tmp_path / "hygon.yaml").write_text("name: Hygon\nmodels: {6320: BW1000, 0100: New}")
    hygon = next(profile for profile in load_profiles([tmp_path / "hygon.yaml"]) if profile.name == "hygon")
    assert [hygon.models[key] for key in ("6320", "0100", "55b7")] == ["BW1000", "New", "Z100L"]
    assert hygon.resource.name == "hygon.com/dcu"


def test_a_new_profile_must_say_what_it_matches(tmp_path):
    (tmp_path / "new.yaml").write_text("name: new\npci:\n  vendor: 1bcf")
    with pytest.raises(DocumentError, match=r"new\.yaml:2: pci: the key 'match' is required"):
        load_profiles([tmp_path / "new.yaml"])


@pytest.mark.parametrize(
    ("data", "empty"),
    [(b"", True), (b" \r\n\t\n", True), (b"# soon\n---\n", True), (b"{}", False), (b"vendors:\n", False)],
)
def test_a_document_says_whether_it_is_empty(data, empty):
    assert Document("config.yaml", data).empty is empty


@pytest.mark.parametrize("env", ["{}", "{DEBUG: }"])
def test_a_hook_needs_a_variable_or_it_would_get_the_containers(env):
    def hooks(env):
        text = f"programs: /bin/hook\nversionMarker: v\noldest: '1'\ncommands: [[run]]\nenv: {env}"
        return Document("acme.yaml", text.encode()).decode(CdiHooks)

    assert hooks("{DEBUG: '0'}").env == {"DEBUG": "0"}
    with pytest.raises(DocumentError, match=r"acme\.yaml:5: env: has 0 entries, and needs at least 1"):
        hooks(env)
