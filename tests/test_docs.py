"""The manual lists every reason, finding, key, option and metric that the code has."""

import re
from pathlib import Path

from msgspec import inspect

from agent.cli.main import accelnode
from agent.configuration.schema import Config
from agent.metrics.readings import SERIES
from probes.fault_table import SEVERITIES, rule_for, table_of
from probes.profile import Profile
from tests.support.host import PROFILES, parse_config

ROOT = Path(__file__).parents[1]
SOURCE = "\n".join(path.read_text() for name in ("agent", "modules") for path in (ROOT / name).rglob("*.py"))
VENDOR_PAGES = ("amd", "ascend", "gaudi", "nics")


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def missing(names, text):
    assert names
    return sorted(name for name in set(names) if not re.search(rf"[`.]{re.escape(name)}[`.]", text))


def keys(kind):
    if isinstance(kind, inspect.DictType):
        return keys(kind.value_type)
    fields = kind.fields if isinstance(kind, inspect.StructType) else ()
    return [key for field in fields for key in keys(field.type) or [field.encode_name]]


def test_every_reason_and_finding_is_explained():
    reasons = re.findall(r'\b(?:failed|waiting|skipped|SourceError)\(\s*"([-a-z]+)"', SOURCE)
    codes = re.findall(r'\bFinding\(\s*"([-a-z]+)"', SOURCE)
    assert missing(reasons, page("troubleshooting")) == missing(codes, page("troubleshooting")) == []


def test_every_key_and_option_is_listed():
    flags = [flag for parameter in accelnode.commands["run"].params for flag in parameter.opts]
    assert missing([*keys(inspect.type_info(Config)), *flags], page("configuration")) == []


def test_every_key_of_a_profile_is_listed():
    manual = re.sub(r"\[\]`", "`", page("profiles"))
    assert missing(keys(inspect.type_info(Profile)), manual) == []


def test_every_metric_is_listed():
    names = re.findall(r'(?:(?:gauge|_family)\(\s*"|"accelnode_)(\w+)"', SOURCE) + [
        each.name for each in SERIES
    ]
    manual = page("metrics")
    assert missing(names, manual + re.sub(r"(_total|(?<=build)_info)`", "`", manual)) == []


def test_every_action_and_named_fault_is_listed():
    rules = {rule for profile in PROFILES for rows in table_of(profile.name).values() for rule in rows}
    named = [
        rule.code
        for rule in rules
        if not re.search("xid-|npu-[0-9a-f*]", rule.code) and rule.action != "forget"
    ]
    assert missing([*SEVERITIES, *named], "".join(map(page, ("health", *VENDOR_PAGES)))) == []


def test_the_xids_that_withdraw_for_good_are_listed():
    listed = re.search(r"\| `fatal` \| Xid ([0-9, ]+)", page("health"))[1].split(", ")
    assert listed == [str(n) for n in range(200) if rule_for("nvidia", f"xid-{n}").severity == "fatal"]


def test_the_example_configuration_is_valid():
    example = re.search(r"(?s)```yaml\n(.*?)```", page("configuration"))[1]
    assert parse_config(example).cluster.startup_taint


def test_the_files_that_the_docs_name_exist():
    text = "".join(path.read_text() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
    named = re.findall(r"`((?:agent|modules|probes|tests|packaging)/[\w./-]+)`", text)
    assert len(named) > 20
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_links_lead_somewhere():
    for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", path.read_text()):
            text = (path.parent / target if target else path).read_text()
            headings = [re.sub(r"[^\w -]", "", title).lower() for title in re.findall(r"(?m)^#+ (.*)", text)]
            assert not anchor or anchor in [title.replace(" ", "-") for title in headings], (path, anchor)
