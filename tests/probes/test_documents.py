import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.config import Config
from probes.document import Document, DocumentError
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
        ("listen: a\n---\nlisten: b", "not valid YAML"),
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


WORDS = [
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
