"""A reload that runs `installCommand`. The lab tests it under systemd, with real modules."""

import asyncio
import sys
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from agent.concurrency.tasks import Broadcast
from agent.configuration.schema import ReloadOptions
from agent.maintenance import install, reload
from agent.maintenance.assess import Subject
from agent.maintenance.install import Install, InstallError
from agent.maintenance.steps import StepError, Steps
from agent.persistence.memory import Reload
from agent.snapshot.settings_files import stored_config
from probes.document import DocumentError
from probes.root import HostRoot
from tests.support.host import NVIDIA, parse_config

CONFIG = "vendors: {nvidia: {installCommand: [apt-get, install, 'https://user:secret@mirror/a.deb']}}"
BEFORE = ["withdraw", "cordon", "evict", "stop", "unload"]
AFTER = ["load", "start", "verify", "uncordon"]


@pytest.fixture
def gpu_host(host):
    host.add_gpu()
    host.module_files(*NVIDIA)
    return host


def walk(host, monkeypatch, journal, config=CONFIG, failing=None):
    """Runs a reload from `journal`, in which only the step `failing` fails. Returns its steps and outcome."""
    taken = []

    async def step(name):
        taken.append(name)
        if name == failing:
            raise StepError("it broke")

    async def commit(change):
        host.memory = change(host.memory)
        agent.state, agent.memory = host.decide(config).state, host.memory
        agent.cycles.notify()
        return True

    async def run():
        await commit(lambda memory: replace(memory, reload=journal))
        task = asyncio.create_task(reload.Reloader(agent).run())
        assert await agent.cycles.until(lambda: agent.memory.reload is None, 30)
        task.cancel()

    monkeypatch.setattr(Steps, "named", lambda _, name: lambda: step(name))
    monkeypatch.setattr(Steps, "running_services", lambda _: asyncio.sleep(0, []))
    settings = SimpleNamespace(host=HostRoot.open(host.root), config=parse_config(config), node_name="node")
    agent = SimpleNamespace(
        settings=settings, cycles=Broadcast(), cluster=None, commit=commit, hands_off=bool
    )
    asyncio.run(run())
    return taken, host.memory.outcomes["nvidia"]


@pytest.mark.parametrize(
    ("config", "options", "middle"),
    [
        (CONFIG, ReloadOptions(), ["install", "stop", "unload"]),
        (CONFIG, ReloadOptions(install=False), []),
        ("", ReloadOptions(), []),
    ],
)
def test_the_install_runs_after_the_pods_and_the_driver_have_gone(
    gpu_host, monkeypatch, config, options, middle
):
    steps, outcome = walk(gpu_host, monkeypatch, Reload("nvidia", "a", options, False), config)
    assert (steps, outcome.result) == ([*BEFORE, *middle, *AFTER], "done")


def test_a_failed_install_puts_the_driver_back(gpu_host, monkeypatch):
    steps, outcome = walk(
        gpu_host, monkeypatch, Reload("nvidia", "a", ReloadOptions(), False), failing="install"
    )
    assert (steps, outcome.result) == ([*BEFORE, "install", *AFTER], "failed")
    assert outcome.message == "install: it broke. The node is back in service"


@pytest.mark.parametrize("step", ["evict", "install"])
def test_a_reboot_before_the_install_has_succeeded_starts_over(gpu_host, monkeypatch, step):
    journal = Reload("nvidia", "a", ReloadOptions(), False, step, boot_id="earlier", installs=True)
    assert walk(gpu_host, monkeypatch, journal)[0] == [*BEFORE, "install", "stop", "unload", *AFTER]


def test_only_a_driver_that_works_must_be_able_to_come_back(gpu_host):
    def objections():
        state = gpu_host.decide(CONFIG).state
        host, config = HostRoot.open(gpu_host.root), parse_config(CONFIG)
        subject = Subject(host, config, state, gpu_host.memory, *state.vendor("nvidia"), None, "node")
        return subject.assess(ReloadOptions()).objections

    gpu_host.module_files("nvidia", kernel="5.15.0")
    assert "was built for kernel 5.15.0" in objections()[0]
    gpu_host.unload(*NVIDIA)
    assert objections() == ()


@pytest.mark.parametrize(
    ("script", "seconds", "error"),
    [
        ("import sys; assert sys.argv[1:] == ['$HOME; `id`']", 60, None),
        (
            "print('x\\n' * 99999, 'E: https://a:secret@b/c'); exit(100)",
            60,
            "exited with 100 ( E: https://redacted)",
        ),
        ("import time; time.sleep(99)", 1, "did not finish within 1 s"),
    ],
)
def test_without_systemd_the_install_is_a_child_with_no_shell_and_a_deadline(
    monkeypatch, script, seconds, error
):
    monkeypatch.setattr(install, "runs_systemd", lambda _: False)
    job = Install(HostRoot("/", live=True), [sys.executable, "-c", script, "$HOME; `id`"], seconds, "a", "b")
    assert (job.is_there, replace(job, command=["no-such-program"]).is_there) == (True, False)
    try:
        outcome = asyncio.run(job.advance())
    except InstallError as failure:
        outcome = str(failure).removeprefix(f"{sys.executable} ")
    assert outcome == error


@pytest.mark.parametrize("command", ["apt-get install a", "[apt-get install a]", "[-x]", "['']"])
def test_a_command_line_for_a_shell_is_refused(command):
    with pytest.raises(
        DocumentError, match=r"config\.yaml:1: vendors\.nvidia: installCommand: .* give a list"
    ):
        parse_config(f"vendors: {{nvidia: {{installCommand: {command}}}}}")


def test_a_snapshot_keeps_nothing_of_the_command():
    assert set(stored_config(parse_config(CONFIG))["vendors"]["nvidia"]["installCommand"]) == {"redacted"}
