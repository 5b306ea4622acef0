"""Runs the commands and profiles of docs/adding-a-vendor.md, from an unknown card to an allocation."""

import re
import shlex
from pathlib import Path

from click.testing import CliRunner

from agent.cli.main import accelnode
from tests.support.agent import Agent
from tests.support.waiting import eventually

PAGE = (Path(__file__).parents[2] / "docs/adding-a-vendor.md").read_text()


def add_gcu(host, address, number):
    host.install("enflame")
    host.load("enflame")
    path = host.function(address, "1e36:c035", "120000", driver="enflame")
    host.write(f"{path}/enflame/gcu{number}/uevent", f"DEVNAME=gcu{number}")
    host.write(f"/dev/gcu{number}")
    host.write("/dev/gcuctl")


def run(line, *more):
    result = CliRunner().invoke(accelnode, [*shlex.split(line)[1:], *more], standalone_mode=False)
    assert (result.exception, result.return_value) == (None, 0), (line, result.output)
    return result.stdout


def test_each_step_works_on_the_snapshot(host, tmp_path, monkeypatch, short_path, kubelet):
    add_gcu(host, "0000:3b:00.0", 1)
    add_gcu(host, "0000:af:00.0", 0)
    monkeypatch.chdir(tmp_path)
    run(re.search(r"sudo (accelnode snapshot .*)", PAGE)[1], "--host-root", str(host.root))
    (tmp_path / "vendors.d").mkdir()
    profile, outputs = "", {}
    for kind, text in re.findall(r"(?s)```(yaml|sh)\n(.*?)```", PAGE):
        profile += text * (kind == "yaml")
        (tmp_path / "vendors.d/enflame.yaml").write_text(profile)
        outputs |= {line.split()[1]: run(line) for line in re.findall(r"(?m)^accelnode .*", text)}
    assert list(outputs) == ["probe", "load", "cdi", "config", "doctor", "labels"]
    assert outputs["probe"].count("S60") == 2
    assert "/dev/gcuctl" in outputs["cdi"]
    assert "accelnode.io/enflame.wait=false" in outputs["labels"]

    host.root = tmp_path / "host.tar.gz"
    agent = Agent(host, short_path)
    try:
        agent.start("--vendors-dir", tmp_path / "vendors.d", "--device-plugin-dir", kubelet.directory)
        eventually(lambda: kubelet.health("enflame.com/gcu") == {"0": "Healthy", "1": "Healthy"})
        given = kubelet.plugins["enflame.com/gcu"].allocate("1")
    finally:
        agent.stop()
    assert {each.host_path for each in given.devices} == {"/dev/gcu1", "/dev/gcuctl"}
    assert {each.key: each.value for each in given.env} == {"ENFLAME_VISIBLE_DEVICES": "1"}


def test_a_card_that_is_not_there_is_refused(host, tmp_path):
    for card in ("0000:3b:00.0", "gcu"):
        arguments = ["snapshot", str(tmp_path / "a.tar"), "--card", card, "--host-root", str(host.root)]
        assert "no address on this host's PCI bus" in str(CliRunner().invoke(accelnode, arguments).exception)
    assert not (tmp_path / "a.tar").exists()
