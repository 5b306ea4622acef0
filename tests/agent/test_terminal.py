"""What a person at an 80-column terminal sees."""

import json
import re
import subprocess
import sys
from pathlib import Path

import click
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from agent.cli import render, render_top, render_topology
from agent.cli.main import accelnode as program
from agent.cli.render_layout import wrap
from agent.reporting.documents import diagnosis_json, status_json, topology_json
from agent.snapshot.context import CONTEXT, Context
from agent.state import Holding, KubeletFacts
from probes.readings import Readings
from tests.support import paired
from tests.support.agent import accelnode
from tests.support.cli import in_process
from tests.support.faults import FIRST, SECOND, cycle, log, sampled, xid
from tests.support.host import FakeHost, uuid_of
from tests.support.platforms import bridges
from tests.support.terminal import on_terminal

MODEL = "NVIDIA RTX PRO 6000 Blackwell Server Edition"
FAR, FUNCTION = "10000:e1:00.0", "0000:04:00.2"
POD = "research-foundation-models", "llama-finetune-worker-7c9d8f6b5-x2x9q", "main"


def crowd(host):
    """Builds a host with long names of every kind, a fault, and a module that cannot load."""
    paired.build(host)
    above = bridges(host, ["0000:20:01.0", "0000:21:00.0", "0000:22:00.0"])
    host.add_gpu("0000:2f:00.0", 1, model=MODEL, above=above)
    host.add_gpu(FAR, 2, model=MODEL)
    for kind in ("current", "max"):
        paired.link(host, FAR, kind, 32)
    for n in range(3, 14):
        host.add_nic(f"0000:{n + 0x60:x}:00.0", n)
    function = host.function(FUNCTION, "15b3:101e", "020700", driver="mlx5_core")
    host.link(f"{function}/physfn", paired.sysfs(paired.NIC, ""))
    host.add_mlu()
    host.write("/etc/modprobe.d/no.conf", "blacklist cambricon_peermem")
    log(host, xid(119, "2f"))
    values = {"utilization": 1, "temperature": 71, "power": 542, "memory_used": 61 << 30}
    readings = {each: Readings(values | {"memory_total": 96 << 30}) for each in (paired.GPU, FAR)}
    held = (Holding("nvidia.com/gpu", (uuid_of(2),), owner=POD),)
    kubelet = KubeletFacts("/var/lib/kubelet/device-plugins/kubelet.sock", holdings=held, containers=held)
    host.write(CONTEXT, msgspec.json.encode(Context(kubelet=kubelet, samples=sampled(readings))).decode())
    return host


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    return crowd(FakeHost(tmp_path_factory.mktemp("crowded")))


@pytest.mark.parametrize(
    ("command", "whole"),
    [
        ("probe", [MODEL, FAR, f"VF of {paired.NIC}", "cambricon-pci-drv_s1m1"]),
        ("status", [MODEL, FAR, "xid-119"]),
        ("top --once", [MODEL, FAR, "/".join(POD[:2]), "61.0/96G"]),
        ("top --interval 0.1", [MODEL, FAR, "/".join(POD[:2]), "`accelnode doctor`"]),
        ("doctor", [FAR, "xid-119"]),
        ("topo", [MODEL, FAR]),
        ("load", ["/etc/modprobe.d/no.conf:1"]),
        ("cdi generate", ["0000:2f:00.0", "`accelnode doctor`"]),
    ],
)
def test_a_report_fits_80_columns_and_breaks_no_word(crowded, command, whole):
    arguments = *command.split(), "--host-root", crowded.root
    shown = on_terminal(*arguments, until="accelnode doctor" if "--interval" in command else None)
    assert [line for line in shown.splitlines() if len(line) > 80] == []
    assert [text for text in whole if text not in shown] == []
    piped = in_process(*arguments).output
    # Headers are not compared: a column whose cells all moved below their rows is named in lower case.
    assert {word for word in piped.split() if not word.isupper()} - {"-"} <= set(shown.split())


def test_warnings_and_errors_are_wrapped_and_a_path_stays_text(tmp_path):
    host = FakeHost(tmp_path / "\x1b]0;title\x07")
    shown = on_terminal("runtime", "configure", "--host-root", host.root, "--state-dir", tmp_path)
    assert f"{tmp_path}/?]0;title?" in shown
    assert "is a snapshot, so nothing is changed" in " ".join(shown.split())
    assert [line for line in shown.splitlines() if len(line) > 80 and len(line.split()) > 1] == []


def test_a_pipe_gets_each_row_on_one_line(crowded):
    piped = in_process("top", "--host-root", crowded.root).stdout
    assert re.search(rf"(?m)^{FAR} +{MODEL} .* 542W +{POD[0]}/{POD[1]}$", piped)


def drawn(renderable, width):
    console = Console(width=width, color_system=None)
    with console.capture() as captured:
        console.print(renderable)
    return captured.get()


def test_only_the_cells_that_have_no_room_go_below_their_row():
    note = " ".join(["word"] * 9)
    rows = [["a", "short", "ok", None], ["b", MODEL, "ok", "one two"], ["c", None, "ok", note]]
    assert drawn(render.grid("ID MODEL STATE NOTE", rows), 54).splitlines() == [
        "ID  MODEL  STATE  NOTE",
        "a   short  ok     -",
        "b          ok     one two",
        f"  model: {MODEL}",
        "c   -      ok",
        f"  note: {note}",
    ]


WORDS = st.lists(st.text("abc:.0卡", min_size=1, max_size=15), min_size=1, max_size=5).map(" ".join)


@given(st.lists(st.tuples(WORDS, WORDS, WORDS), max_size=4), st.integers(30, 100))
def test_a_table_loses_no_word_at_any_width(rows, width):
    shown = drawn(render.grid("N ONE TWO THREE", [("n", *row) for row in rows]), width)
    words = sorted(word for row in rows for cell in row for word in cell.split())
    assert sorted(re.findall(r"(?<!\S)[abc:.0卡]+(?!\S)", shown)) == words


def test_a_command_stays_on_one_line_if_the_terminal_is_wide_enough():
    assert wrap("Run `rmmod a; accelnode load b`, and read the log.", 30, "  Fix: ") == [
        "  Fix: Run",
        "  `rmmod a; accelnode load b`,",
        "       and read the log.",
    ]


@pytest.mark.parametrize("indent", ["", "  Fix: "])
def test_a_command_that_is_wider_than_the_terminal_can_be_pasted(indent):
    command = "echo one 'two  and a half' && echo three four five six; echo seven eight nine"
    for width in range(28, 70, 5):
        lines = wrap(f"Run `{command}`. Then wait.", width, indent)
        assert max(map(len, lines)) <= width
        pasted = subprocess.check_output(["sh", "-c", "\n".join(lines).split("`")[1]], text=True)
        assert pasted == "one two  and a half\nthree four five six\nseven eight nine\n"


def test_topo_and_doctor_name_the_one_card_that_has_no_switch(host, capsys):
    paired.build(host).add_gpu(SECOND, 1)
    diagnosis = host.decide().state.diagnosis
    render_topology.draw(topology_json(diagnosis.topology))
    assert f"No switch shows above {SECOND}. " in capsys.readouterr().out
    [finding] = (each for each in diagnosis.findings if each.code == "topology-hidden")
    assert finding.evidence.startswith(f"no switch shows above {SECOND},")


def command_lines(command, *words):
    yield words
    for name, each in command.commands.items() if isinstance(command, click.Group) else ():
        yield from command_lines(each, *words, name)


def test_every_command_takes_a_short_help_flag():
    """Uses a new process: click caches a command's help option, perhaps from the man page's test."""
    lines = [[*words, "-h"] for words in command_lines(program)]
    script = (
        "from agent.cli.main import accelnode\n"
        f"for words in {lines}: assert accelnode.main(words, standalone_mode=False) == 0"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).count("Usage: ") == len(lines)


def test_config_check_takes_the_file_as_an_argument(host, tmp_path):
    good, bad = tmp_path / "good.yaml", tmp_path / "bad.yaml"
    good.write_text("{}")
    bad.write_text("vendors: {nvida: {}}")
    check = "config", "check", "--host-root", host.root
    assert in_process(*check, good).exit_code == in_process(*check, good, "--config", good).exit_code == 0
    for arguments, message in (([bad], "nvida"), ([good, "--config", bad], "not both"), ([""], "is empty")):
        done = accelnode(*check, *arguments)  # ACCELNODE_CONFIG is set too, and the argument overrides it
        assert (done.returncode, message in done.stderr) == (2, True)


@pytest.mark.parametrize("kubelet", [KubeletFacts("/kubelet.sock"), None])
def test_doctor_says_once_that_there_is_no_kubelet(host, capsys, kubelet):
    paired.build(host).add_mlu()
    host.add_spu(ready=False)
    render.draw_diagnosis(diagnosis_json(host.decide(kubelet=kubelet).state.diagnosis))
    lines = capsys.readouterr().out.splitlines()
    assert sum("kubelet" in line for line in lines) == 1
    assert any("nvidia.com/gpu" in line and "cambricon.com/mlu" in line for line in lines)
    # A resource with another cause keeps its own row.
    assert lines[1].split()[:3] == ["moffett.ai/spu", "no", "driver"]


def test_cdi_generate_warns_of_a_faulted_card(gpus):
    log(gpus, xid(79))
    done = in_process("cdi", "generate", "--dry-run", "--host-root", gpus.root)
    [warning] = (line for line in done.stderr.splitlines() if "fault" in line)
    assert (done.exit_code, warning.startswith(f"warning: {FIRST} has a fatal fault, xid-79")) == (0, True)


def test_drawing_imports_nothing_of_the_node():
    names = [f"agent.cli.{path.stem}" for path in Path(render.__file__).parent.glob("render*.py")]
    script = f"import sys, {', '.join(names)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name for name in loaded if name.partition(".")[0] in ("agent", "modules", "probes")}
    assert ours == {"agent", "agent.cli", "probes", "probes.evidence", "probes.released", *names}


@pytest.fixture
def reports(gpus):
    """The JSON reports of `status` (which has doctor's fields too), `top` and `topo`."""
    gpus.add_nic()
    log(gpus, xid(79))
    state = cycle(gpus).state
    status = status_json(state, {}, {})
    devices = [device for vendor in status["vendors"] for device in vendor["devices"]]
    top = {"devices": devices, "missing": [], "findings": status["findings"]}
    return status, top, topology_json(state.diagnosis.topology)


def draw_all(status, top, topo):
    render.draw_status(status)
    render.draw_diagnosis(status)
    render_top.draw(top)
    print(drawn(render_top.view(top, "a caption\a"), 80))
    render_topology.draw(topo)


def test_the_json_of_the_first_release_is_drawn(reports, capsys):
    status, top, topo = reports
    for device in top["devices"]:
        del device["health"], device["findings"], device["old"]
    for finding in top.pop("findings"):
        del finding["device"], finding["fault"]
    draw_all({key: value for key, value in status.items() if key not in ("health", "nodeGroup")}, top, topo)
    assert re.search(rf"{FIRST} .* xid-79 ", capsys.readouterr().out)


def test_no_control_character_of_a_report_reaches_the_terminal(reports, capsys):
    def spoil(value):
        if isinstance(value, dict):
            return {(key + "\a" * (":" in key)): spoil(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(spoil, value))
        return f"{value}\a" if isinstance(value, str) else value

    status, top, topo = spoil(json.loads(json.dumps(reports)))
    draw_all(status | {"nodeGroup": "a\a", "health": "ok\a"}, top, topo)
    render.draw_status(status | {"vendors": []})
    assert "\a" not in "".join(capsys.readouterr())


def test_status_starts_with_the_node_group_and_the_health(reports, capsys):
    render.draw_status(reports[0] | {"nodeGroup": "training", "health": "failed"})
    assert capsys.readouterr().out.startswith("Node group: training\nHealth: failed\n")
    render.draw_status(reports[0] | {"nodeGroup": None, "health": None})
    assert capsys.readouterr().out.startswith("VENDOR ")
