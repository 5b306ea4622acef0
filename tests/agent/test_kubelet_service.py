"""The kubelet service in this process, with the test in the place of the daemon's loop."""

import asyncio
import ctypes
import errno
import os
import shutil
import socket
import threading
from contextlib import contextmanager

import pytest

from agent.allocation.offer import Offer, OfferedDevice
from agent.configuration.settings import KubeletPaths
from agent.decide.holders import withhold
from agent.kubelet import arrival, deadline, inotify, registration, service
from agent.kubelet.cri import ask_runtime
from agent.kubelet.scan import locate, scan_kubelet
from agent.kubelet.warm_up import warm_up
from probes.root import HostRoot
from tests.support.runtimes import serve_cri
from tests.support.waiting import becomes, eventually

GPU = "nvidia.com/gpu"
HEALTHY = {"card": "Healthy"}
NEVER = 3600.0


class Loop:
    """A stand-in for the daemon's loop.

    It yields to any other plugin, and withholds the card while a pod holds another device id.
    """

    def __init__(self, kubelet, host):
        self.resources, self.deciding = {"nvidia": GPU}, True
        self._paths, self._host = KubeletPaths(kubelet.directory, kubelet.root), host
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))
        self._started = threading.Event()

    def start(self, runtime_socket=None):
        self._runtime_socket = runtime_socket
        self._thread.start()
        assert self._started.wait(20)
        return self

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join(20)

    def ask(self, question):
        async def answer():
            return question()

        return asyncio.run_coroutine_threadsafe(answer(), self._loop).result(20)

    def offer(self, **resources):
        self.resources = resources
        self.ask(self._decide)

    def scan(self):
        asyncio.run_coroutine_threadsafe(self.service.scan(), self._loop).result(20)

    @property
    def facts(self):
        return self.ask(lambda: self.service.facts)

    def _decide(self):
        if not self.deciding:
            return
        facts, offers = self.service.facts, {}
        for name, resource in self.resources.items():
            offer = Offer(resource, {"card": OfferedDevice("card", True)}, yielded=bool(facts.other_sockets))
            offers[name] = withhold(offer, None if any(h.ids != ("card",) for h in facts.holdings) else set())
        self.service.publish(offers, facts)

    async def _run(self):
        self._loop = asyncio.get_running_loop()
        self.service = service.KubeletService(
            self._paths, self._host, lambda: self._loop.call_soon(self._decide), lambda *_: None, None
        )
        self.service.runtime_socket = self._runtime_socket
        await self.service.scan()
        self._decide()
        self._task = asyncio.create_task(self.service.run())
        self._loop.call_soon(self._started.set)
        await asyncio.wait([self._task])


@pytest.fixture
def loop(kubelet, short_path, monkeypatch):
    """A `Loop` with polling disabled, so that whatever happens is the result of an event."""
    for module, name in ((service, "_POLL"), (service, "_POLL_AT_REST"), (arrival, "_POLL")):
        monkeypatch.setattr(module, name, NEVER)
    monkeypatch.setattr(registration, "backoff", lambda *_: NEVER)
    loop = Loop(kubelet, HostRoot(str(short_path), live=True))
    yield loop
    loop.stop()


def told(kubelet, health=HEALTHY, resource=GPU):
    becomes(lambda: kubelet.health(resource), health, interval=0.005)


def first_list(kubelet):
    return eventually(lambda: GPU in kubelet.plugins and kubelet.plugins[GPU].lists, interval=0.005)[0]


def own_sockets(kubelet):
    return sorted(path.name for path in kubelet.directory.glob("accelnode-*"))


@contextmanager
def silent(path):
    """A server that listens and never answers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        server.listen()
        yield server


@contextmanager
def blocking(path):
    """A file whose readers wait until the block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    os.mkfifo(path)
    writer = os.open(path, os.O_RDWR)
    try:
        yield
    finally:
        path.unlink()
        os.close(writer)


def test_the_first_kubelet_is_served_before_pod_resources_is_up_and_without_a_decision(loop, kubelet):
    kubelet.stop()
    shutil.rmtree(kubelet.root)
    loop.start().deciding = False
    kubelet.start(with_pod_resources=False)
    told(kubelet)


def test_a_restarted_kubelet_does_not_wait_for_the_back_off(loop, kubelet):
    loop.start()
    for _ in range(3):
        told(kubelet)
        kubelet.stop()
        kubelet.start()
    told(kubelet)


def test_a_kubelet_that_has_bound_its_socket_is_served_once_it_listens(loop, kubelet):
    kubelet.stop()
    loop.start()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(kubelet.directory / "kubelet.sock"))
        eventually(lambda: loop.ask(lambda: loop.service._kubelet.identity), interval=0.005)
        server.listen()
        eventually(lambda: GPU in loop.facts.engaged, interval=0.005)
        kubelet.start()  # replaces the socket above, which never answered
        told(kubelet)


def test_without_inotify_watches_an_expected_kubelet_is_polled_for(loop, kubelet, monkeypatch):
    def exhausted(*_):
        ctypes.set_errno(errno.ENOSPC)
        return -1

    monkeypatch.setattr(inotify._libc, "inotify_add_watch", exhausted)
    kubelet.stop()
    loop.start()
    kubelet.start()
    told(kubelet)


@pytest.mark.parametrize(("directory", "expected_for"), [("missing", NEVER), (".", 0.0)])
def test_nothing_is_polled_fast_unless_a_kubelet_is_expected(
    short_path, monkeypatch, directory, expected_for
):
    monkeypatch.setattr(arrival, "_FAST_POLL_FOR", expected_for)
    arrivals = arrival.Arrivals(short_path / directory / "kubelet.sock", lambda: None)
    assert [arrivals._pause(watched=watched, met=False) for watched in (True, False)] == [None, arrival._POLL]


@pytest.mark.parametrize("met", [False, True])
def test_a_kubelet_that_came_just_after_the_scan_does_not_get_the_slow_poll(short_path, met):
    arrivals = arrival.Arrivals(path := short_path / "kubelet.sock", lambda: None)
    with silent(path):
        assert arrivals._pause(watched=False, met=met) == arrival._FAST_POLL
        assert arrival.Arrivals(path, lambda: None)._pause(watched=False, met=True) == arrival._POLL


@pytest.mark.parametrize("record", ["checkpoint", "pod-resources"])
def test_a_new_kubelets_first_list_withholds_a_card_held_under_another_id(loop, kubelet, record):
    kubelet.stop()
    loop.start()
    if record == "checkpoint":
        kubelet.checkpoint(GPU, ["foreign"], [])
    else:
        kubelet.held = {GPU: ["foreign"]}
    kubelet.start(with_pod_resources=record == "pod-resources")
    assert [device.health for device in first_list(kubelet)] == ["Unhealthy"]


def test_after_a_reboot_the_resources_that_pods_have_are_listed_first(loop, kubelet, monkeypatch):
    monkeypatch.setattr(service, "_HEAD_START", NEVER)
    loop.resources = {name: f"example.com/{name}" for name in "abc"} | {"nvidia": GPU}
    kubelet.stop()
    kubelet.checkpoint(GPU, ["card"], [])
    loop.start()
    kubelet.start()
    eventually(lambda: len(loop.facts.registered) == 4, interval=0.005)
    assert kubelet.asked_for[0] == GPU


def test_warming_up_leaves_nothing_behind_and_needs_no_directory(short_path):
    for directory in (short_path, short_path / "missing"):
        asyncio.run(warm_up(directory))
    assert list(short_path.iterdir()) == []


def test_a_plugin_that_is_quicker_to_a_new_kubelet_keeps_its_resource(loop, kubelet):
    kubelet.stop()
    loop.start()
    kubelet.allocatable = {GPU: ["foreign"]}
    loop.ask(lambda: (kubelet.start(), kubelet.other_plugin("unknown.sock")))
    becomes(lambda: loop.facts.allocatable, {GPU: {"foreign"}}, interval=0.005)
    assert (loop.facts.engaged, kubelet.registrations) == (set(), 0)


def test_a_silent_runtime_holds_up_neither_the_start_nor_a_new_kubelet(
    loop, kubelet, short_path, monkeypatch
):
    monkeypatch.setattr("agent.kubelet.cri._DEADLINE", NEVER)
    monkeypatch.setattr(service, "_RUNTIME_PATIENCE", 0.0)
    with silent(short_path / "cri.sock"):
        loop.start("/cri.sock")
        told(kubelet)
        kubelet.stop()
        kubelet.start()
        told(kubelet)


def test_the_runtime_is_asked_once_a_kubelet_is_there(loop, kubelet, short_path):
    runtime = serve_cri(short_path / "cri.sock", "containerd", "2.1.0")
    kubelet.stop()
    loop.start("/cri.sock")
    kubelet.start()
    assert eventually(lambda: loop.facts.runtime, interval=0.005).version == "2.1.0"
    runtime.stop(None)


def test_renamings_leave_no_socket_server_or_task(loop, kubelet, monkeypatch):
    monkeypatch.setattr(registration, "AFTERGLOW", 0.0)
    loop.start()
    told(kubelet)
    tasks = loop.ask(lambda: len(asyncio.all_tasks()))
    for number in range(30):
        loop.offer(**{f"n{number}": f"example.com/n{number}"})
        told(kubelet, resource=f"example.com/n{number}")
    loop.scan()
    becomes(lambda: own_sockets(kubelet), ["accelnode-n29.sock"], interval=0.005)
    becomes(lambda: [name for name, each in kubelet.plugins.items() if each.connected], ["example.com/n29"])
    eventually(lambda: loop.ask(lambda: len(asyncio.all_tasks())) <= tasks + 1, interval=0.005)
    loop.offer(nvidia=GPU)
    told(kubelet)


def test_a_resource_that_is_away_for_a_moment_keeps_its_stream(loop, kubelet, monkeypatch):
    monkeypatch.setattr(registration, "AFTERGLOW", NEVER)
    loop.start()
    told(kubelet)
    loop.offer()
    told(kubelet, {})
    loop.scan()
    loop.offer(nvidia=GPU)
    told(kubelet)
    assert kubelet.registrations == 1


@pytest.mark.parametrize("needed_by", ["pod", "plugin"])
def test_a_withdrawn_resource_keeps_its_socket_while_a_pod_or_another_plugin_has_it(
    loop, kubelet, monkeypatch, needed_by
):
    monkeypatch.setattr(registration, "AFTERGLOW", 0.0)
    loop.resources["spare"] = "example.com/spare"
    loop.start()
    eventually(lambda: len(loop.facts.registered) == 2, interval=0.005)

    def withdraw():
        loop.resources = {}
        loop._decide()
        if needed_by == "pod":
            kubelet.held = {GPU: ["card"]}
        else:
            kubelet.other_plugin("unknown.sock")
            kubelet.allocatable = {GPU: ["foreign"]}

    loop.ask(withdraw)
    loop.scan()
    becomes(lambda: own_sockets(kubelet), ["accelnode-nvidia.sock"], interval=0.005)
    assert kubelet.plugins[GPU].connected
    kubelet.held = kubelet.allocatable = {}
    loop.scan()
    becomes(lambda: own_sockets(kubelet), [], interval=0.005)


def test_another_plugins_socket_name_is_made_safe(kubelet):
    with silent(kubelet.directory / os.fsdecode(b"a\x1b\xff.sock")):
        seen = asyncio.run(
            scan_kubelet(KubeletPaths(kubelet.directory, kubelet.root), HostRoot("/", live=False))
        )
    assert seen.other_sockets == (f"{kubelet.directory}/a\ufffd1b\ufffdff.sock",)


def test_a_read_that_is_stuck_is_not_started_again(monkeypatch):
    monkeypatch.setattr(deadline, "DEADLINE", 0.0)
    release, starts = threading.Event(), []

    def read():
        starts.append(None)
        return release.wait()

    assert [deadline.in_time("stuck", read) for _ in range(5)] == [None] * 5
    release.set()
    monkeypatch.setattr(deadline, "DEADLINE", NEVER)
    eventually(lambda: deadline.in_time("stuck", read))
    assert len(starts) == 2


def test_a_stuck_process_list_holds_up_no_scan(kubelet, short_path, monkeypatch):
    monkeypatch.setattr(deadline, "DEADLINE", 0.05)
    release = threading.Event()
    monkeypatch.setattr("agent.kubelet.cri.runtime_sockets", lambda _: release.wait() and [])
    monkeypatch.setattr(KubeletPaths, "following", lambda *_: release.wait())
    host, paths = HostRoot(str(short_path), live=True), KubeletPaths(kubelet.directory, short_path, False)
    assert (locate(paths, host), asyncio.run(ask_runtime(host, None))) == (paths, None)
    release.set()


def test_a_stuck_checkpoint_is_reported_and_nothing_is_registered_blind(loop, kubelet, monkeypatch):
    monkeypatch.setattr(deadline, "DEADLINE", 0.05)
    with blocking(kubelet.directory / "kubelet_internal_checkpoint"):
        seen = asyncio.run(
            scan_kubelet(KubeletPaths(kubelet.directory, kubelet.root), HostRoot("/", live=False))
        )
        assert "does not return" in seen.errors[seen.socket]
        loop.start()
        assert (loop.facts.errors, loop.facts.engaged) == (seen.errors, set())
    monkeypatch.setattr(deadline, "DEADLINE", NEVER)
    eventually(lambda: loop.scan() or kubelet.health(GPU) == HEALTHY, interval=0.005)
