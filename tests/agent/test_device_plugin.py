"""The running agent and a kubelet, over real sockets."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent.configuration.settings import KubeletPaths
from agent.kubelet.endpoint import Server
from agent.kubelet.scan import locate
from agent.kubelet.wire import device_plugin as wire
from agent.kubelet.wire import grpc
from modules import command
from probes.root import HostRoot
from tests.support.agent import accelnode
from tests.support.blocking import blocked
from tests.support.host import uuid_of
from tests.support.kubelet import FakeKubelet
from tests.support.waiting import becomes, eventually

GPU = "nvidia.com/gpu"
HEALTHY = {uuid_of(0): "Healthy", uuid_of(1): "Healthy"}


@pytest.fixture
def start(host, agent, kubelet):
    host.add_gpu("0000:0f:00.0", 0, numa_node=1)
    host.add_gpu("0000:47:00.0", 1, numa_node=-1)
    return lambda *options, config="": agent.start(
        "--device-plugin-dir", kubelet.directory, *options, config=config
    )


@pytest.fixture
def plugin(start, agent, kubelet):
    start()
    becomes(lambda: (kubelet.health(GPU), agent.status()["ready"]), (HEALTHY, True))
    return kubelet.plugins[GPU]


def test_grpc_is_loaded_only_once_the_host_has_a_kubelet(host, agent, short_path):
    def has_grpc():
        return "cygrpc" in Path(f"/proc/{agent.process.pid}/maps").read_text()

    host.add_gpu("0000:0f:00.0", 0)
    kubelet = FakeKubelet(short_path / "late")
    agent.start("--kubelet-dir", kubelet.root)
    assert (agent.reason("nvidia.device-plugin"), has_grpc()) == ("no-kubelet", False)
    kubelet.start()
    try:
        becomes(lambda: kubelet.health(GPU), {uuid_of(0): "Healthy"})
        becomes(lambda: agent.reason("nvidia.device-plugin"), "serving")
        assert has_grpc()
    finally:
        kubelet.stop()


def test_hints_health_and_refusals(plugin, host, kubelet, agent):
    assert [[node.id for node in device.topology.nodes] for device in plugin.lists[0]] == [[1], []]
    assert not plugin.lists[0][1].HasField("topology")
    host.remove("/sys/bus/pci/devices/0000:47:00.0")
    becomes(lambda: kubelet.health(GPU), HEALTHY | {uuid_of(1): "Unhealthy"})
    for name, code in ((uuid_of(1), "FAILED_PRECONDITION"), ("nonsense", "INVALID_ARGUMENT")):
        with pytest.raises(grpc.RpcError, match=name):
            plugin.allocate(name)
        assert agent.metrics()[f"accelnode_rpcs_total{{code={code},method=Allocate,resource={GPU}}}"] == 1
    assert len(plugin.lists) == 2


def test_a_preference_ignores_what_it_does_not_know(plugin):
    request = wire.PreferenceRequest(containers=[{"available": ["gone", *HEALTHY], "size": 2}])
    (answer,) = plugin.call("GetPreferredAllocation", request, wire.PreferenceResponse).containers
    assert (plugin.options.preferred_allocation, set(answer.ids)) == (True, set(HEALTHY))


def test_allocate_answers_while_the_loop_is_stuck(start, agent, host, kubelet):
    start(config=f"labels: {{featureFile: {agent.directory}/features}}")
    becomes(lambda: kubelet.health(GPU), HEALTHY)
    # Wait for the feature file's last rewrite.
    eventually(lambda: "health=ok" in (agent.directory / "features").read_text())
    # Each cycle of the loop ends by reading the feature file, which now blocks as on a dead disk.
    with blocked(SimpleNamespace(root=agent.directory), "features"):
        eventually(lambda: "BREAKING" in lease_on(agent.directory / "features"))
        assert kubelet.plugins[GPU].allocate(uuid_of(0)).devices[0].host_path == "/dev/nvidia0"


def lease_on(path):
    locks = Path("/proc/locks").read_text().splitlines()
    return " ".join(line for line in locks if f":{path.stat().st_ino} " in line)


def test_a_socket_that_is_deleted_while_its_server_starts_is_not_taken_for_served(short_path):
    async def scenario():
        server = Server(short_path / "plugin.sock")
        starting = asyncio.create_task(server.start({}))
        await asyncio.sleep(0)  # the server has bound its socket, and waits for gRPC to start
        server.socket.unlink()
        await starting
        try:
            return server.reachable
        finally:
            await server.stop()

    assert asyncio.run(scenario()) is False


def test_the_plugin_survives_repeated_kubelet_restarts(plugin, kubelet):
    for _ in range(4):
        kubelet.stop()
        kubelet.start()
        becomes(lambda: kubelet.health(GPU), HEALTHY)
    assert kubelet.plugins[GPU].allocate(uuid_of(1)).devices[0].host_path == "/dev/nvidia1"


@pytest.mark.parametrize("trouble", ["stream", "socket"])
def test_the_plugin_registers_again_when_its_stream_or_socket_goes(plugin, kubelet, trouble):
    plugin.stream.cancel() if trouble == "stream" else (kubelet.directory / "accelnode-nvidia.sock").unlink()
    eventually(lambda: kubelet.plugins[GPU] is not plugin and kubelet.health(GPU) == HEALTHY)


def test_a_kubelet_that_comes_late_is_served(start, agent, kubelet):
    kubelet.stop()
    start()
    assert agent.reason("nvidia.device-plugin") == "no-kubelet"
    kubelet.start()
    becomes(lambda: agent.reason("nvidia.device-plugin"), "serving")


def test_abandoned_streams_do_not_exhaust_the_server(plugin, kubelet):
    for _ in range(100):
        stream = plugin.watch()
        next(stream)
        stream.cancel()
    assert plugin.allocate(uuid_of(0)).devices
    assert kubelet.registrations == 1


def test_programs_run_while_grpc_threads_are_live(plugin):
    async def run_many():
        return [await command.run(HostRoot("/", live=True), ["/bin/echo", "ran"], 30) for _ in range(50)]

    assert {(done.status, done.output) for done in asyncio.run(run_many())} == {(0, "ran")}
    assert plugin.connected


def test_a_serving_plugin_keeps_its_resource_until_it_has_left(start, agent, kubelet, host):
    host.add_mlu()
    other_plugin = kubelet.other_plugin("nvidia-gpu.sock")
    start(config="allocation: {takeOverAfterSeconds: 0.5}")
    eventually(lambda: kubelet.health("cambricon.com/mlu"))
    assert (agent.reason("nvidia.device-plugin"), GPU in kubelet.plugins) == ("other-plugin", False)
    other_plugin.stop(None).wait()
    becomes(lambda: kubelet.health(GPU), HEALTHY)


def test_yielding_to_another_plugin_keeps_the_stream_open_and_sends_no_list(plugin, agent, kubelet, host):
    kubelet.other_plugin("nvidia-gpu.sock")
    becomes(lambda: agent.reason("nvidia.device-plugin"), "other-plugin")
    host.remove("/dev/nvidia0")
    becomes(lambda: agent.reason("nvidia.driver"), "nodes-missing")
    assert (plugin.connected, len(plugin.lists)) == (True, 1)


def test_a_card_from_an_earlier_plugin_returns_when_its_pod_ends(start, host, kubelet):
    host.add_mlu("0000:4f:00.0", 0)
    host.add_mlu("0000:50:00.0", 1)
    kubelet.held = {"cambricon.com/mlu": ["MLU-1001"]}
    kubelet.checkpoint("cambricon.com/mlu", ["MLU-1001"], ["/dev/cambricon_dev1"])
    start()
    eventually(lambda: kubelet.health("cambricon.com/mlu"))
    assert [device.health for device in kubelet.plugins["cambricon.com/mlu"].lists[0]] == [
        "Healthy",
        "Unhealthy",
    ]
    kubelet.held = {}
    becomes(lambda: set(kubelet.health("cambricon.com/mlu").values()), {"Healthy"})


def test_a_wrong_kubelet_dir_names_the_missing_socket(start, agent, kubelet, short_path):
    start("--kubelet-dir", short_path / "elsewhere")
    becomes(lambda: kubelet.health(GPU), HEALTHY)
    assert f"{short_path}/elsewhere/pod-resources/kubelet.sock does not answer" in agent.log


def test_registration_does_not_wait_for_the_api_server(start, agent, kubelet, short_path):
    start("--kubeconfig", short_path / "not-there-yet", "--node-name", "a")
    becomes(lambda: kubelet.health(GPU), HEALTHY)
    eventually(lambda: "not-there-yet does not exist" in agent.status()["outputs"]["cluster"]["message"])


def test_a_gpu_off_the_bus_costs_no_other_pod_its_admission(plugin, host, kubelet):
    host.remove("/sys/bus/pci/devices/0000:47:00.0")
    becomes(lambda: kubelet.health(GPU)[uuid_of(1)], "Unhealthy")
    request = wire.PreferenceRequest(containers=[{"available": [uuid_of(0)], "size": 1}])
    (answer,) = plugin.call("GetPreferredAllocation", request, wire.PreferenceResponse).containers
    assert plugin.allocate(*answer.ids).devices[0].host_path == "/dev/nvidia0"


def test_a_second_agent_leaves_the_first_its_registration(plugin, agent, kubelet):
    second = accelnode(
        "run", "--listen", "127.0.0.1:0", *agent.common, "--device-plugin-dir", kubelet.directory
    )
    assert (second.returncode, "error:" in second.stderr) == (1, True)
    assert plugin.allocate(uuid_of(0)).devices
    assert (plugin.connected, kubelet.registrations) == (True, 1)


def test_an_edit_is_applied_on_the_open_stream_and_a_bad_one_is_not(plugin, agent, kubelet):
    shared = {f"{card}::{index}": "Healthy" for card in HEALTHY for index in range(2)}
    agent.config.write_text("vendors: {nvidia: {replicas: 2}}")
    becomes(lambda: kubelet.health(GPU), shared)
    agent.config.write_text("vendors: {nvidia: {replicas: many}}")
    becomes(lambda: agent.status()["outputs"]["config"]["reason"], "bad-config")
    assert "config.yaml:1: vendors.nvidia.replicas" in agent.status()["outputs"]["config"]["message"]
    assert (kubelet.health(GPU), kubelet.registrations) == (shared, 1)
    agent.config.write_text("vendors: {nvidia: {replicas: 2, renameShared: true}}")
    becomes(lambda: (kubelet.health(GPU), kubelet.health(f"{GPU}.shared")), ({}, shared))


def test_the_kubelets_root_is_read_from_its_command_line_unless_it_is_given(host, kubelet):
    host.write("/proc/7/comm", "kubelet")
    host.write("/proc/7/cmdline", "kubelet\0--root-dir\0/var/lib/k0s/kubelet\0")
    root, default = HostRoot.open(host.root), host.root / "var/lib/kubelet"
    found = locate(KubeletPaths(kubelet.directory, default, root_given=False), root)
    assert (found.device_plugins, found.root) == (kubelet.directory, host.root / "var/lib/k0s/kubelet")
    assert locate(KubeletPaths(kubelet.directory, default), root).root == default
    host.write("/proc/7/cmdline", "kubelet\0")
    assert locate(found, root).root == default
