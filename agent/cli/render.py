"""Human-readable reports. Each is drawn from the same JSON that `-o json` prints.

The kubectl plugin also runs the `render*` modules, off the node and on the JSON of any release. So they
import nothing that reads a host, and treat a field that the first release lacked as optional.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import click
import yaml

from agent.cli.render_layout import COLOURS, Json, terminal_width, wrap
from agent.cli.render_layout import grid as grid
from agent.cli.render_layout import printable as printable
from agent.cli.render_layout import say as say
from agent.cli.render_layout import table as table
from agent.cli.render_layout import warn as warn
from probes.evidence import Evidence


def emit(report: Json, output: str, draw: Callable[[Json], None]) -> None:
    if output == "json":
        click.echo(json.dumps(report, indent=2))
    elif output == "yaml":
        click.echo(to_yaml(report), nl=False)
    else:
        draw(report)


def to_yaml(tree: object) -> str:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(tree, Dumper=dumper, sort_keys=False)


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _evidence_and_remedy(evidence: Iterable[str], remedy: str) -> None:
    for line in evidence:
        say(line, "  > ")
    if remedy:
        say(remedy, "  Fix: ")


def _advice(verdicts: Iterable[tuple[str, Json]]) -> None:
    given = set()
    for subject, verdict in verdicts:
        if verdict["remedy"] and verdict["remedy"] not in given:
            given.add(verdict["remedy"])
            click.echo()
            say(f"{subject}: {verdict['message']}")
            _evidence_and_remedy(verdict["evidence"], verdict["remedy"])


def draw_devices(report: Json) -> None:
    if not report["devices"]:
        say("No supported card was found.")
        return
    table("ADDRESS VENDOR ROLE ID NUMA DRIVER RDMA MODEL", map(_device_row, report["devices"]))
    if ports := [port for device in report["devices"] for port in device["ports"] if port["guid"]]:
        click.echo()
        table(
            "PORT LINK STATE GUID PKEYS",
            ([p["name"], p["linkLayer"], p["state"], p["guid"], " ".join(p["pkeys"])] for p in ports),
        )


def _device_row(device: Json) -> list[object]:
    remarks = [name for name in ("reserved", "excluded") if device[name]]
    remarks += [f"VF of {device['physicalFunction']}"] if device["physicalFunction"] else []
    remarks += [f"{len(device['parts'])} parts"] * bool(device.get("parts"))
    remarks += filter(None, [device.get("attributes", {}).get("shape")])
    return [
        *(
            device["address"],
            device["vendor"],
            device["role"],
            f"{device['vendorId']}:{device['deviceId'] or '????'}",
        ),
        *(device["numaNode"], device["driver"], ",".join(device["rdmaDevices"])),
        (device["model"] or "-") + (f" ({', '.join(remarks)})" if remarks else ""),
    ]


def draw_load(report: Json) -> None:
    if not report["modules"]:
        say("No supported card was found, so there is nothing to load.")
        return
    rows = (
        (
            step["name"],
            step["vendor"],
            step["state"],
            None if step["state"] in ("loaded", "would-load") else step["message"],
        )
        for step in report["modules"]
    )
    table("MODULE VENDOR STATE WHY", rows)
    _advice((step["vendor"], step) for step in report["modules"])
    blamed = {step["message"] for step in report["modules"]}
    for device in report["devices"]:
        if device["state"] in ("failed", "waiting") and device["message"] not in blamed:
            click.echo()
            say(f"{device['vendor']}: {device['message']}")
            _evidence_and_remedy((), device["remedy"])


def draw_specs(report: Json) -> None:
    if not report["specs"]:
        say("No device is ready, so there is no spec.")
    for each in report["specs"]:
        click.echo(printable(each["path"] or "(not written)"))
        for device in each["spec"]["devices"]:
            click.echo(printable(f"  {each['spec']['kind']}={device['name']}"))


def draw_labels(labels: Json) -> None:
    click.echo("".join(printable(f"{key}={value}") + "\n" for key, value in labels.items()), nl=False)


def draw_status(status: Json) -> None:
    components = [
        (v["name"], name, verdict) for v in status["vendors"] for name, verdict in v["components"].items()
    ]
    outputs = [
        ("agent", name, v)
        for name, v in status["outputs"].items()
        if v["reason"] not in ("written", "no-monitors")
    ]
    devices = [device for vendor in status["vendors"] for device in vendor["devices"]]
    titles = {"nodeGroup": "Node group", "health": "Health"}
    if heading := [f"{title}: {status[key]}" for key, title in titles.items() if status.get(key) is not None]:
        for line in heading:
            say(line)
        click.echo()
    if not components:
        say(f"{_sentence(status['condition']['message'])}.")
    if components or outputs:
        rows = ((owner, name, v["state"], v["message"]) for owner, name, v in (*components, *outputs))
        table("VENDOR COMPONENT STATE DETAIL", rows)
    if devices:
        click.echo()
        table(
            "ADDRESS VENDOR ROLE STATE REASON HEALTH MODEL",
            (
                [*map(d.get, ("address", "vendor", "role", "state", "reason", "health", "model"))]
                for d in devices
            ),
        )
    if status.get("holds"):
        click.echo()
        table(
            "HOLD BY UNTIL REASON",
            ([h[key] for key in ("vendor", "by", "until", "reason")] for h in status["holds"]),
        )
    verdicts = [(f"{owner}.{name}", verdict) for owner, name, verdict in (*components, *outputs)]
    _advice([*verdicts, *((device["vendor"], device) for device in devices)])
    told = {"module-not-loaded", *(each["reason"] for each in (*devices, *(v for _, v in verdicts)))}
    draw_findings(f for f in status["findings"] if f["severity"] != "info" and f["code"] not in told)


def _draw_resources(resources: Sequence[Json]) -> None:
    """Prints the resource table. A missing kubelet, normal outside Kubernetes, is reported once for all."""
    absent = [each for each in resources if each.get("kubelet") == "absent"]
    unasked = [each for each in resources if each.get("kubelet") == "not-asked"]
    if others := [each for each in resources if each not in (*absent, *unasked)]:
        answers = {True: "yes", False: "no", None: "unknown"}
        rows = ((r["name"], answers[r["allocatable"]], r["step"], r["message"]) for r in others)
        table("RESOURCE ALLOCATABLE STOPS-AT DETAIL", rows)
        click.echo()
    if absent:
        names = ", ".join(each["name"] for each in absent)
        say(f"{_sentence(absent[0]['message'])}, which is normal outside Kubernetes.")
        say(f"Not offered to pods: {names}.")
        click.echo()
    if unasked:
        names = ", ".join(each["name"] for each in unasked)
        say(f"The kubelet could not be asked. These have usable devices: {names}.")
        click.echo()


def draw_diagnosis(report: Json) -> None:
    _draw_resources(report["resources"])
    if report["gpudirect"]:
        keys = "accelerator", "vendor", "nic", "distance", "verdict", "basis", "message"
        paths = ({"basis": "inferred", **path} for path in report["gpudirect"])
        table(
            "ACCELERATOR VENDOR NIC DISTANCE GPUDIRECT BASIS DETAIL",
            ([path[key] for key in keys] for path in paths),
        )
    draw_findings(report["findings"])
    if report["resources"] or report["gpudirect"] or report["findings"]:
        click.echo(f"\n{tally(report['findings'])}.")
    else:
        say("No supported card is in use, so there is nothing to check.")


def tally(findings: Iterable[Json]) -> str:
    counts = Counter(finding["severity"] for finding in findings)
    return ", ".join(f"{counts[kind]} {kind}{'s' * (counts[kind] != 1)}" for kind in ("error", "warning"))


def draw_findings(findings: Iterable[Json]) -> None:
    for finding in findings:
        severity = printable(finding["severity"])
        heading = "\n".join(wrap(f"{severity} {finding['code']}: {finding['subject']}", terminal_width()))
        click.echo("\n" + heading.replace(severity, click.style(severity, fg=COLOURS.get(severity)), 1))
        evidence = Evidence.parse(finding["evidence"])
        say(evidence.headline, "  ")
        _evidence_and_remedy(evidence.quoted, finding["remedy"])
