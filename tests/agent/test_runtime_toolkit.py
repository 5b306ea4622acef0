"""How the daemon configures the container runtime: one restart, verification, and rollback."""

import itertools
import json
import os

import pytest
from msgspec.structs import replace

from agent.runtime.journal import Journal
from probes.runtime import K3S_SOCKET, Runtime
from tests.support.runtimes import CONFIG, DEBIAN, PROGRAM, make_machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = make_machine(tmp_path, monkeypatch)
    machine.write(CONFIG, DEBIAN)
    machine.start()
    return machine


def test_one_restart_applies_every_change_and_no_other_follows(machine):
    for _ in range(2):
        verdict = machine.ensure(add_runtime="nvidia", set_as_default=True)
        assert verdict.message == "containerd 1.7.24 runs with CDI on and the nvidia runtime as its default"
        assert (verdict.state, machine.restarts) == ("ready", 1)
    assert (machine.running.cdi, machine.running.default_handler) == (True, "nvidia")


def test_a_file_that_is_ahead_of_the_process_only_needs_the_restart(machine):
    machine.write(CONFIG, text := DEBIAN.replace('cri"]\n', 'cri"]\nenable_cdi = true\n'))
    assert (machine.ensure().state, machine.restarts, machine.read()) == ("ready", 1, text)


def test_a_failed_change_is_taken_back_and_never_tried_again(machine):
    machine.accepts = lambda text: "enable_cdi" not in text
    for _ in range(3):
        verdict = machine.ensure()
        assert (verdict.reason, machine.restarts, machine.read()) == ("runtime-rolled-back", 2, DEBIAN)
    assert "containerd did not start (Job for containerd.service failed)" in verdict.message
    machine.accepts, machine.version = lambda text: True, "1.7.30"
    machine.start()
    assert machine.ensure().state == "ready"


def test_an_edit_without_effect_is_taken_back(machine):
    verdict = machine.ensure(config_file="/etc/unread.toml")
    assert verdict.message == "containerd came back, but not with CDI on; /etc/unread.toml was restored"
    assert not machine.path("/etc/unread.toml").exists()


def test_a_runtime_that_stays_down_is_reported_until_it_is_up(machine):
    machine.accepts = lambda text: False
    assert [machine.ensure().reason for _ in range(2)] == ["runtime-down"] * 2
    machine.accepts = lambda text: True
    machine.start()
    assert (machine.ensure().reason, machine.restarts, machine.read()) == ("runtime-rolled-back", 2, DEBIAN)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("works", [True, False])
def test_a_kill_between_any_two_steps_converges(tmp_path, monkeypatch, works):
    for fatal in itertools.count():
        (directory := tmp_path / str(fatal)).mkdir()
        machine = make_machine(directory, monkeypatch)
        machine.write(CONFIG, DEBIAN)
        machine.start()
        machine.accepts = lambda text: works or "enable_cdi" not in text
        steps = itertools.count()

        def killable(action, steps=steps, fatal=fatal):
            def step(*arguments):
                if next(steps) == fatal:
                    raise Killed
                result = action(*arguments)
                if next(steps) == fatal:
                    raise Killed
                return result

            return step

        with monkeypatch.context() as patch:
            patch.setattr("pathlib.Path.replace", killable(os.replace))
            patch.setattr(machine, "start", killable(machine.start))
            patch.setattr("agent.runtime.restart.in_thread", in_place)
            try:
                machine.ensure()
                break
            except Killed:
                pass
        assert machine.ensure().reason == ("runtime-configured" if works else "runtime-rolled-back"), fatal
        assert (machine.running.cdi, machine.read() != DEBIAN) == (works, works), fatal
        record = Journal(machine.state).peek().record
        assert (record.trial, len(record.changes)) == (None, int(works)), fatal
        assert machine.restarts <= (2 if works else 3), fatal
    assert fatal >= 12


async def in_place(work):
    return work()


def test_a_restart_that_always_kills_the_agent_is_no_loop(machine, monkeypatch):
    start = machine.start

    def start_and_kill():
        start()
        raise Killed

    machine.accepts = lambda text: "enable_cdi" not in text
    monkeypatch.setattr(machine, "start", start_and_kill)
    for _ in range(4):
        with pytest.raises(Killed):
            machine.ensure()
    assert (machine.ensure().reason, machine.restarts, machine.read()) == ("runtime-rolled-back", 4, DEBIAN)


@pytest.mark.parametrize("junk", ["", "{", '{"formatVersion": 2}', "[" * 100_000], ids=len)
def test_a_bad_journal_is_set_aside(machine, junk):
    (directory := machine.state / "runtime").mkdir(parents=True)
    (directory / "journal.json").write_text(junk)
    assert machine.ensure().state == "ready"
    assert [path.read_text() for path in directory.glob("*.bad")] == [junk]


def running(**fields):
    return lambda machine: setattr(machine, "running", replace(machine.running, **fields))


@pytest.mark.parametrize(
    ("prepare", "settings", "reason"),
    [
        (running(), {"enabled": False}, "disabled"),
        (lambda m: setattr(m, "host", replace(m.host, live=False)), {}, "snapshot"),
        (lambda m: setattr(m, "running", None), {}, "runtime-silent"),
        (lambda m: setattr(m, "has_unit", False), {}, "runtime-unit-missing"),
        (lambda m: m.path(PROGRAM).unlink(), {"add_runtime": "nvidia"}, "runtime-program-missing"),
        (lambda m: m.path(PROGRAM).chmod(0o644), {"add_runtime": "nvidia"}, "runtime-program-missing"),
        (lambda m: m.write(CONFIG, "version = = 2"), {}, "runtime-config-invalid"),
        (lambda m: m.path("/etc/containerd/.config.toml.tmp").mkdir(), {}, "runtime-config-unwritable"),
        (running(cdi=True), {}, "runtime-configured"),
        (running(socket=K3S_SOCKET), {}, "runtime-config-generated"),
        (running(socket=K3S_SOCKET, cdi=True), {}, "runtime-configured"),
        (running(version="1.6.20"), {}, "cdi-unsupported"),
        (running(name="docker"), {}, "cdi-unsupported"),
        (running(), {"runtime": "crio"}, "other-runtime"),
        (running(), {"add_runtime": "moffett"}, "no-vendor-runtime"),
        (running(), {"add_runtime": "nvida"}, "no-vendor-runtime"),
        (running(), {"set_as_default": True}, "no-vendor-runtime"),
    ],
)
def test_when_nothing_is_touched(machine, prepare, settings, reason):
    prepare(machine)
    before = machine.read()
    assert (machine.ensure(**settings).reason, machine.restarts, machine.read()) == (reason, 0, before)
    record = Journal(machine.state).peek().record
    assert (record.changes, record.trial) == ((), None)


def test_the_daemon_waits_while_the_command_has_locked_the_journal(machine):
    with Journal(machine.state).locked():
        assert machine.ensure().reason == "runtime-busy"


def test_a_runtime_that_does_not_report_its_settings_is_restarted_once(machine, monkeypatch):
    machine.running = Runtime("crio", "1.28.0", "/run/crio/crio.sock", cdi=True)
    monkeypatch.setattr(machine, "start", lambda: None)
    for _ in range(2):
        assert "does not report all of that" in machine.ensure(add_runtime="nvidia").message
    assert machine.restarts == 1


def test_docker_is_verified_on_its_own_socket(machine, monkeypatch):
    async def docker(host):
        runtimes = json.loads(machine.read("/etc/docker/daemon.json"))["runtimes"] if machine.restarts else {}
        return Runtime("docker", "26.1.5", "/run/docker.sock", False, (), ("runc", *runtimes))

    machine.running = Runtime("docker", "26.1.5", "/run/cri-dockerd.sock", cdi=False)
    monkeypatch.setattr(machine, "start", lambda: None)
    monkeypatch.setattr("agent.runtime.toolkit.ask_docker", docker)
    assert machine.ensure(add_runtime="nvidia").message == "docker 26.1.5 runs with the nvidia runtime"
