"""`accelnode expect` and `accelnode check`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from agent.cli import answers, render, render_check
from agent.cli.options import duration, kubelet_options, option, output_option
from agent.configuration.expect import Expect, check_expected_vendors
from agent.configuration.schema import Config
from agent.configuration.settings import Settings, SettingsError
from agent.decide.acceptance import results
from agent.decide.acceptance.expectation import compare
from agent.decide.acceptance.inventory import describe
from agent.decide.acceptance.passive import Passive
from agent.persistence.memory import Check
from agent.reporting.documents import Json
from probes.document import Document
from probes.evidence import Evidence
from probes.rdma import NAME_PATTERN

_FIELDS = "name", "subject", "result", "measured", "expected", "evidence", "remedy"
_NO_EXPECT = Check(
    "expect",
    "host",
    "skipped",
    evidence="nothing says what this node should have",
    remedy="Run `accelnode expect` on a good node, and give that file as --expect or in the configuration.",
)


def _ask(settings: Settings, *, opens_devices: bool) -> tuple[answers.Answer, Passive]:
    answer = answers.report(settings, "check", opens_devices=opens_devices)
    for warning in answer.report.warnings:
        render.warn(warning)
    return answer, msgspec.convert(answer.report.body, Passive)


@click.command()
@output_option
@answers.asks_agent
def expect(settings: Settings, output: str) -> int:
    """Describe this node as the configuration for all nodes of its model."""
    _, passive = _ask(settings, opens_devices=True)
    rows = [each for each in (*passive.health, *passive.stored) if each.result in ("fail", "unknown")]
    rows += (each for each in compare(passive.expect, passive.inventory) if each.result == "fail")
    doubts: dict[str, list[str]] = {}  # subjects by cause, so that each cause is printed once
    for each in rows:
        said = f"{each.measured}; expected {each.expected}" if each.shortfall else each.evidence
        doubts.setdefault(Evidence.parse(said).headline, []).append(each.subject)
    for said, subjects in doubts.items():
        render.warn(f"{', '.join(dict.fromkeys(subjects))}: {said}")
    if doubts:
        render.warn("this node may not be sound, so read the file before you check other nodes against it")
    elif not passive.inventory.vendors:
        render.warn("no supported card was found")
    tree = {"expect": msgspec.json.decode(msgspec.json.encode(describe(passive.inventory)))}
    render.emit(tree, "yaml" if output == "table" else output, print)
    return 0


@click.command()
@click.argument("names", nargs=-1, metavar="[VENDOR|DEVICE]...")
@option("--passive", is_flag=True, help="Open no device. It also works on a snapshot.")
@option("--expect", "file", metavar="FILE", help="Take `expect` from this file instead of the configuration.")
@option("--rdma-device", metavar="NAME", help="Move data through this one.  [default: each card's pair]")
@option("--timeout", "deadline", type=duration, metavar="TIME", help="For each test.  [default: 60s]")
@option("-q", "--quiet", is_flag=True, help="Show no progress.")
@kubelet_options
@output_option
@answers.asks_agent
def check(
    settings: Settings,
    names: tuple[str, ...],
    passive: bool,
    file: str | None,
    rdma_device: str | None,
    deadline: float | None,
    quiet: bool,
    output: str,
) -> int:
    """Check the node against `expect` and the health rules, and move data through its idle cards.

    Exits 1 if a check fails, or if no card could be tested.
    """
    if passive and (names or rdma_device):
        raise SettingsError("--passive tests no card, so it takes neither a card's name nor --rdma-device")
    if rdma_device and not re.fullmatch(NAME_PATTERN, rdma_device):
        raise SettingsError(f"--rdma-device: {rdma_device!r} is not an RDMA device's name, such as rxe0")
    given = _read_expect(settings, Path(file)) if file is not None else None
    tested: list[Check] = []
    if not passive:
        from agent.cli.check_cards import check_cards

        tested = check_cards(settings, names, given, rdma_device, deadline, quiet=quiet)
    answer, found = _ask(settings, opens_devices=not passive)
    repeated = {(each.name, each.subject) for each in tested if each.result in ("pass", "fail")}
    checks = [
        *(list(compare(given or found.expect, found.inventory)) or [_NO_EXPECT]),
        *found.health,
        *(each for each in found.stored if (each.name, each.subject) not in repeated),
        *tested,
    ]
    untested = not passive and not any(
        each.result == "fail" or (each.name, each.result) == (results.MEMORY, "pass") for each in tested
    )
    report: Json = {"checks": _rows(checks), **({"source": answer.source} if answer.source else {})}
    render.emit(report, output, render_check.draw)
    if output == "table":
        click.echo()
        render.say(
            f"Checks: {render_check.tally(report['checks'])}.{' No card was tested.' * untested}", err=True
        )
    elif untested:
        render.warn("no card was tested")
    unread = found.inventory.vendors is None  # for example under a wrong --host-root
    return int(untested or unread or any(each.result == "fail" for each in checks))


def _read_expect(settings: Settings, path: Path) -> Expect:
    document = Document.read(path)
    wanted = document.decode(Config).expect
    if wanted == Expect():
        raise document.error("", "it has nothing under the key 'expect'")
    check_expected_vendors(wanted, settings.profiles, document)
    return wanted


def _rows(checks: Sequence[Check]) -> list[Json]:
    return [
        {key: getattr(each, key) for key in _FIELDS} | ({"bytesPerSecond": each.rates} if each.rates else {})
        for each in checks
    ]
