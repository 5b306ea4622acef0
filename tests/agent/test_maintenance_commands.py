"""`hold`, `release`, `reload` and `cleanup` as commands, on a snapshot."""

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.cli.options import duration
from tests.support.agent import accelnode
from tests.support.waiting import becomes, eventually


def holds(agent):
    return [(hold["vendor"], hold["reason"]) for hold in agent.status()["holds"]]


def test_a_hold_set_with_no_agent_reaches_the_next_and_is_released_through_it(host, agent):
    host.add_gpu()
    agent.config.touch()
    assert (
        "is on hold until 20"
        in accelnode("hold", "NVIDIA", "--reason=firmware", "--for=2h", *agent.common).stdout
    )
    agent.start()
    assert holds(agent) == [("nvidia", "firmware")]
    assert agent.metrics()["accelnode_hold{by=command,vendor=nvidia}"] == 1
    assert "firmware" in accelnode("status", *agent.common).stdout

    accelnode("hold", *agent.common)
    done = accelnode("release", "nvidia", *agent.common)
    assert (done.returncode, done.stdout) == (1, "Every driver is still held, by command: no reason given\n")
    assert accelnode("release", *agent.common).returncode == 0
    becomes(lambda: holds(agent), [])


@pytest.mark.parametrize("command", ["hold", "release", "clear-fault"])
def test_an_empty_name_is_refused(host, agent, command):
    host.add_nic()  # a NIC has no UUID, and an empty name must not match it
    agent.config.touch()
    done = accelnode(command, "", *agent.common)
    assert (done.returncode, "''" in done.stderr) == (2, True)


def test_a_snapshot_allows_only_a_dry_run(host):
    host.add_gpu()
    done = accelnode("reload", "nvidia", "--host-root", host.root)
    assert (done.returncode, "only --dry-run works" in done.stderr) == (2, True)
    done = accelnode("reload", "nvidia", "--dry-run", "--host-root", host.root)
    assert "Modules to unload: " in done.stdout
    # Refused, since the snapshot lacks the module files.
    assert (done.returncode, "refused: " in done.stdout) == (1, True)


def test_cleanup_idles_the_agent_and_removes_only_its_own_files(host, agent, kubelet):
    def files():
        places = agent.run_dir, agent.state_dir, cdi, kubelet.directory
        return {path.name for place in places for path in place.rglob("*")}

    host.add_gpu()
    cdi = agent.directory / "cdi"
    options = "--device-plugin-dir", kubelet.directory, "--cdi-dir", cdi
    agent.start(*options)
    becomes(lambda: agent.status()["ready"], True)
    (cdi / "nvidia.yaml").touch()
    (agent.state_dir / "notes").touch()
    before = files()
    assert "would remove" in accelnode("cleanup", "--dry-run", *agent.common, *options).stdout
    assert files() == before >= {"accelnode.io-nvidia.json", "accelnode-nvidia.sock", "state.json", "all"}

    assert accelnode("cleanup", *agent.common, *options).returncode == 0
    assert files() == {"nvidia.yaml", "notes", "kubelet.sock"}
    eventually(lambda: "idle until restarted" in agent.log)
    assert agent.process.poll() is None


@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 99))
def test_a_duration_is_the_sum_of_its_parts(hours, minutes, seconds):
    assert duration(f" {hours}H{minutes}m{seconds}s ") == 3600 * hours + 60 * minutes + seconds


@given(st.text("0123456789.smhd -e²٣", max_size=12))
def test_any_other_text_is_a_duration_or_is_refused_by_name(text):
    try:
        outcome = duration(text) >= 1
    except click.BadParameter as error:
        outcome = repr(text) in error.message
    assert outcome
