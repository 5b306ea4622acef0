"""MIG layouts, with a whole agent and the real API server, on a made-up host with the stand-in NVML.

No kubelet ends this Node's pods, which lets a test say how long an eviction takes.
"""

import json
import secrets
import shutil
import subprocess

import pytest

from agent.memory import LAYOUT_STEPS
from tests.soak.hardware import NVIDIA, Card
from tests.soak.host import Host, write
from tests.support import mig
from tests.support.agent import Agent, accelnode
from tests.support.waiting import becomes, eventually

CARDS = FIRST, SECOND = [Card(NVIDIA, number, 0, 0x10 + 2 * number) for number in range(2)]
LABEL, STATE = "nvidia.com/mig.config", "nvidia.com/mig.config.state"
GPU, SMALL, LARGE = "nvidia.com/gpu", "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb"
LAYOUTS = """\
version: v1
mig-configs:
  second-in-two:
    - {devices: [0], mig-enabled: false}
    - {devices: [1], mig-enabled: true, mig-devices: {3g.40gb: 2}}
  too-much:
    - {devices: all, mig-enabled: true, mig-devices: {4g.40gb: 1, 2g.20gb: 2}}
"""
LEASES = "leases", "--namespace=accelnode"


class Machine:
    def __init__(self, directory, cluster, kubelet):
        self.host, self.cluster, self.kubelet = Host(directory, CARDS), cluster, kubelet
        self.root, self.name = self.host.root, f"node-{secrets.token_hex(4)}"
        self.agent, self.file = Agent(self.host, directory), directory / "layouts.yaml"
        self.file.write_text(LAYOUTS)
        write(self.root / "proc/devices", "Character devices:\n195 nvidia\n236 nvidia-caps\n509 nvidia-uvm")
        (directory / "kubeconfig").write_text(cluster.kubeconfig("accelnode"))
        self.local = "--device-plugin-dir", kubelet.directory, "--kubelet-dir", kubelet.root
        self.access = "--node-name", self.name, "--kubeconfig", directory / "kubeconfig"
        cluster.create("v1", "Node", self.name)
        self.configure()

    def configure(self, layouts=None, **more):
        layouts = {"enabled": True, "file": str(self.file), **(layouts or {})}
        vendors = {"nvidia": {"migStrategy": "mixed", "migLayouts": layouts}}
        config = {"vendors": vendors, "maintenance": {"force": True, "leaseSeconds": 15}}
        self.config = json.dumps(config | more)
        self.agent.config.write_text(self.config)

    def start(self, *, cluster=True):
        self.agent.start(*self.local, *(self.access if cluster else ()), config=self.config)

    def kill(self):
        self.agent.process.kill()
        self.agent.process.wait()
        self.agent.process = None

    def reboot(self):
        """As an H100 comes back: whole. A mode that was pending takes effect."""
        self.agent.stop()
        self.kubelet.stop()
        for card in CARDS:
            file = mig.layout_file(self.root / "trouble-nvml", card.address)
            is_pending = file.exists() and file.read_text().startswith("mode 0 1")
            file.write_text("mode 1 1\n" if is_pending else "mode 0 0\n")
        shutil.rmtree(self.root / "proc/driver/nvidia/capabilities", ignore_errors=True)
        write(self.root / "proc/sys/kernel/random/boot_id", secrets.token_hex(16))
        self.kubelet.start()

    def trouble(self, words):
        self.host.trouble_library(NVIDIA, words)

    def layouts(self):
        return [mig.layout_of(self.root / "trouble-nvml", card.address) for card in CARDS]

    def label(self, *labels):
        self.cluster.kubectl("label", "node", self.name, "--overwrite", *labels)

    def reaches(self, state, reason=None):
        def holds():
            verdict = self.agent.component("nvidia.mig")
            assert self.cluster.labels(self.name).get(STATE) == state, verdict
            assert reason in (None, verdict["reason"]), verdict
            return verdict

        return eventually(holds, 90, 0.1)

    def ask(self, name, state="success", reason=None):
        self.label(f"{LABEL}={name}")
        eventually(lambda: name in self.agent.component("nvidia.mig")["message"])
        return self.reaches(state, reason)["message"]

    def says(self, words):
        eventually(lambda: words in self.agent.component("nvidia.mig")["message"], 90)

    def healthy(self, resource):
        plugin = self.kubelet.plugins.get(resource)
        listed = self.kubelet.health(resource) if plugin and plugin.connected else None
        return sorted(name for name, health in (listed or {}).items() if health == "Healthy")

    def offers(self, expected):
        def counts():
            return {name: len(ids) for name in list(self.kubelet.plugins) if (ids := self.healthy(name))}

        becomes(counts, expected, 60)

    def ever_offered(self):
        lists = (listed for plugin in self.kubelet.plugins.values() for listed in plugin.lists)
        return {device.id for listed in lists for device in listed if device.health == "Healthy"}

    def add_pod(self, name, resource, device):
        container = {"name": "main", "image": "none", "resources": {"limits": {resource: 1}}}
        spec = {"nodeName": self.name, "containers": [container], "automountServiceAccountToken": False}
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "namespace": "team"},
            "spec": spec,
        }
        eventually(lambda: self.cluster.kubectl("create", "-f", "-", stdin=pod))  # once it has an account
        self.kubelet.pods[name] = {resource: [device]}

    def evicted(self):
        pods = self.cluster.get("/api/v1/namespaces/team/pods")["items"]
        return [pod["metadata"]["name"] for pod in pods if "deletionTimestamp" in pod["metadata"]]

    def end_pod(self, name):
        self.cluster.kubectl("delete", "pod", name, "--namespace=team", "--force")
        del self.kubelet.pods[name]

    def leases(self):
        return json.loads(self.cluster.kubectl("get", *LEASES, "--output=json"))["items"]

    def command(self, *arguments):
        return accelnode("mig", *arguments, *self.agent.common, *self.local)


@pytest.fixture(scope="module")
def team(cluster):
    cluster.kubectl("create", "namespace", "team")


@pytest.fixture
def machine(cluster, team, kubelet, short_path):
    try:
        machine = Machine(short_path, cluster, kubelet)
        yield machine
        print(machine.agent.log if machine.agent.process else "")
        machine.agent.stop()
    finally:
        subprocess.run(["umount", "--recursive", "--lazy", short_path / "root/sys"], check=True)
    cluster.kubectl("delete", "pods", "--all", "--namespace=team", "--force")
    cluster.kubectl("delete", *LEASES, "--all")
    cluster.kubectl("delete", "node", machine.name)


def test_a_label_changes_one_card_and_moves_only_its_pod(machine, cluster):
    machine.start()
    machine.offers({GPU: 2})
    assert (machine.agent.reason("nvidia.mig"), STATE in cluster.labels(machine.name)) == ("no-layout", False)
    machine.add_pod("stays", GPU, FIRST.id)
    machine.add_pod("moves", GPU, SECOND.id)

    machine.ask("second-in-two", "pending")
    becomes(machine.evicted, ["moves"])
    assert (machine.healthy(GPU), machine.layouts()) == ([FIRST.id], [None, None])
    assert cluster.is_cordoned(machine.name)
    assert [lease["spec"]["holderIdentity"] for lease in machine.leases()] == [machine.name]

    machine.end_pod("moves")
    machine.reaches("success")
    assert machine.layouts() == [None, {"3g.40gb": 2}]
    machine.offers({GPU: 1, LARGE: 2})
    assert (machine.evicted(), cluster.is_cordoned(machine.name)) == ([], False)
    becomes(machine.leases, [])
    assert all(
        FIRST.id in {d.id for d in each if d.health == "Healthy"}
        for each in machine.kubelet.plugins[GPU].lists[1:]
    )
    given = machine.kubelet.plugins[LARGE].allocate(machine.healthy(LARGE)[0])
    assert {"/dev/nvidia1", "/dev/nvidia-caps/nvidia-cap147"} <= {each.host_path for each in given.devices}

    # The kernel's name gi1 comes back for another profile.
    machine.kubelet.pods.clear()
    cluster.kubectl("delete", "pods", "--all", "--namespace=team", "--force")
    machine.ask("all-4g.40gb")
    machine.offers({"nvidia.com/mig-4g.40gb": 2})
    machine.ask("all-disabled")
    machine.offers({GPU: 2})


def test_what_cannot_be_had_is_refused_before_anything_changes(machine, cluster):
    machine.configure(maintenance={})
    machine.start()
    machine.offers({GPU: 2})
    machine.add_pod("bare", GPU, SECOND.id)
    version, lists = (
        cluster.node(machine.name)["metadata"]["resourceVersion"],
        machine.kubelet.plugins[GPU].lists,
    )
    count = len(lists)
    for name, cause in {
        "all-1g.10g": f"no such layout for {FIRST.address}, {SECOND.address}; did you mean all-1g.10gb?",
        "too-much": f"{FIRST.address}, {SECOND.address}: 2 x 2g.20gb, 1 x 4g.40gb takes 8 compute slices",
        "second-in-two": "no controller would recreate the pod team/bare",
    }.items():
        assert cause in machine.ask(name, "failed", "mig-refused")
    machine.file.write_text(LAYOUTS.replace("3g.40gb", "3g.40"))
    machine.agent.process.send_signal(1)
    machine.says(f"{machine.file}:5: ")
    machine.file.write_text(LAYOUTS)
    machine.ask("all-disabled")  # it holds already
    assert (len(lists), machine.evicted(), machine.layouts(), machine.leases()) == (count, [], [None] * 2, [])
    assert not any(each["spec"].get("unschedulable") for each in cluster.history(machine.name, version))
    assert any("takes 8 compute slices" in event["message"] for event in cluster.events(machine.name))


def test_a_reboot_restores_it_without_a_turn_or_an_eviction_and_offers_no_whole_card(machine, cluster):
    machine.label(f"{LABEL}=all-1g.10gb")
    machine.start()
    machine.reaches("success")
    machine.offers({SMALL: 14})
    ids = machine.healthy(SMALL)
    assert machine.ever_offered() == set(ids)
    machine.add_pod("survivor", SMALL, ids[3])

    machine.reboot()
    cluster.stop_api_server()
    try:
        machine.start()
        machine.offers({SMALL: 14})
    finally:
        cluster.start_api_server()
    assert (machine.ever_offered(), machine.evicted(), machine.leases()) == (set(ids), [], [])

    stamps = [file.stat().st_mtime_ns for file in machine.root.glob("trouble-nvml.mig-*")]
    machine.agent.stop()
    machine.start()
    assert machine.agent.reason("nvidia.mig") == "mig-applied"
    machine.offers({SMALL: 14})
    assert machine.command("all-1g.10gb").stdout.endswith("done: the layout all-1g.10gb holds.\n")
    assert [file.stat().st_mtime_ns for file in machine.root.glob("trouble-nvml.mig-*")] == stamps


def test_it_waits_for_its_turn_and_is_called_off_by_another_label(machine, cluster):
    metadata = {
        "name": "accelnode-reload-0",
        "namespace": "accelnode",
        "labels": {"accelnode.io/reload-turn": "true"},
    }
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
    spec = {
        "holderIdentity": "other",
        "leaseDurationSeconds": 300,
        "renewTime": "2099-01-01T00:00:00.000000Z",
    }
    cluster.kubectl("create", "-f", "-", stdin=lease | {"spec": spec})
    machine.start()
    machine.offers({GPU: 2})
    machine.add_pod("user", GPU, FIRST.id)
    machine.ask("all-balanced", "pending")
    machine.says("other nodes have their turn")
    assert (machine.healthy(GPU), machine.evicted()) == ([FIRST.id, SECOND.id], [])

    cluster.kubectl("delete", *LEASES, "--all")
    becomes(machine.evicted, ["user"])
    machine.ask("all-disabled")
    machine.offers({GPU: 2})
    assert (machine.layouts(), cluster.is_cordoned(machine.name)) == ([None, None], False)
    becomes(machine.leases, [])


def test_it_goes_on_after_a_kill_at_every_step_and_in_the_middle_of_a_card(machine, cluster):
    machine.start()
    machine.offers({GPU: 2})
    machine.agent.stop()
    machine.label(f"{LABEL}=all-balanced")
    (machine.agent.directory / "sitecustomize.py").write_text(KILLER)
    command = machine.agent.command(*machine.local, *machine.access)
    killed = []
    for _ in LAYOUT_STEPS:
        env = {"PYTHONPATH": str(machine.agent.directory), "SPARE": " ".join(killed)}
        assert subprocess.run(command, env=env, capture_output=True, timeout=90).returncode == -9
        killed.append(
            json.loads((machine.agent.state_dir / "state.json").read_text())["boot"]["relayout"]["step"]
        )
        if killed[-1] == "apply":
            machine.trouble(f"mig-stall=2@{SECOND.address}")
            machine.start()
            becomes(lambda: machine.layouts()[1], {"3g.40gb": 1, "2g.20gb": 1}, 60)
            machine.kill()
            machine.trouble("")
    assert tuple(killed) == LAYOUT_STEPS
    machine.start()
    machine.reaches("success")
    machine.offers({SMALL: 4, "nvidia.com/mig-2g.20gb": 2, LARGE: 2})
    assert not cluster.is_cordoned(machine.name)
    becomes(machine.leases, [])


# Ends the agent as soon as its journal has a step that is not in $SPARE on disk.
KILLER = """
import os, sys
if "run" in sys.orig_argv:
    from agent.local.store import Store
    save = Store.save
    def save_and_die(store, memory):
        save(store, memory)
        if memory.boot.relayout and memory.boot.relayout.step not in os.environ["SPARE"].split():
            os.kill(os.getpid(), 9)
    Store.save = save_and_die
"""


def test_a_failure_half_way_is_told_card_by_card_and_stops_the_rollout(machine, cluster):
    machine.start()
    machine.offers({GPU: 2})
    machine.trouble(f"mig-room=3@{SECOND.address}")
    message = machine.ask("all-1g.10gb", "failed", "mig-failed")
    assert f"{SECOND.address} now has 3 x 1g.10gb (creating a 1g.10gb: NVML says: Insufficient Res" in message
    assert machine.layouts() == [{"1g.10gb": 7}, {"1g.10gb": 3}]
    machine.offers({SMALL: 7})
    eventually(lambda: message in machine.leases()[0]["metadata"].get("annotations", {}).values())
    assert not cluster.is_cordoned(machine.name)
    becomes(lambda: cluster.labels(machine.name)["accelnode.io/health"], "degraded")

    machine.trouble("")
    machine.agent.stop()
    machine.start()  # neither tries it again, nor forgets it
    assert "wins over a command" in machine.command("all-disabled").stdout
    assert machine.agent.component("nvidia.mig")["message"] == message
    assert machine.command("all-1g.10gb").returncode == 0
    machine.offers({SMALL: 14})
    becomes(machine.leases, [])


def test_a_mode_that_needs_a_reset_asks_for_a_reboot_and_is_finished_after_it(machine):
    machine.start()
    machine.offers({GPU: 2})
    machine.trouble("mig-needs-reset")
    message = machine.ask("second-in-two", "failed", "mig-reboot-required")
    assert f"needs a reboot: {SECOND.address} now has MIG off (on after a reboot)" in message
    machine.offers({GPU: 1})
    machine.reboot()
    machine.start()
    machine.offers({GPU: 1, LARGE: 2})
    machine.reaches("success")
    becomes(machine.leases, [])


def test_on_bare_metal_a_command_wins_over_the_configuration(machine):
    machine.configure({"enabled": False})
    listing = machine.command().stdout
    assert f"{FIRST.address}  MIG off\n" in listing
    assert "all-1g.10gb.me, all-1g.20gb" in listing
    assert machine.command("second-in-two", "--dry-run").stdout == (
        f"{FIRST.address}  MIG off\n{SECOND.address}  MIG off -> 2 x 3g.40gb\nPods to move: none\n"
    )
    refused = machine.command("second-in-two")
    assert (refused.returncode, "migLayouts.enabled" in refused.stdout) == (1, True)
    assert machine.layouts() == [None, None]

    machine.configure()
    assert machine.command("second-in-two").returncode == 0  # with no agent
    assert machine.layouts() == [None, {"3g.40gb": 2}]
    machine.configure({"default": "all-7g.80gb"})
    machine.reboot()
    machine.start(cluster=False)
    machine.offers({GPU: 1, LARGE: 2})
    assert "Asked for: second-in-two, by a command" in machine.command().stdout

    machine.kubelet.pods["job"] = {GPU: [FIRST.id]}
    assert "the pod team/job holds a device" in machine.command("all-enabled").stdout
    machine.kubelet.pods.clear()
    machine.command("--forget")
    machine.offers({"nvidia.com/mig-7g.80gb": 2})


def test_a_group_asks_and_the_label_wins_and_a_change_by_hand_is_undone(machine):
    config = {"vendors": {"nvidia": {"migLayouts": {"default": "all-3g.40gb"}}}}
    machine.configure(nodeGroups=[{"name": "split", "selector": {"pool": "split"}, "config": config}])
    machine.label("pool=split")
    machine.start()
    machine.offers({LARGE: 4})
    machine.ask("second-in-two")
    machine.label(f"{LABEL}-")
    machine.says("the layout all-3g.40gb holds")

    mig.layout_file(machine.root / "trouble-nvml", FIRST.address).write_text("mode 1 1\n")
    shutil.rmtree(machine.root / "proc/driver/nvidia/capabilities/gpu0")
    machine.host.announce(FIRST)
    becomes(machine.layouts, [{"3g.40gb": 2}] * 2, 60)


def test_it_keeps_off_where_the_mig_manager_runs(machine, cluster):
    machine.label("nvidia.com/gpu.deploy.mig-manager=true", f"{LABEL}=all-1g.10gb", f"{STATE}=rebooting")
    machine.start()
    machine.offers({GPU: 2})
    machine.reaches("rebooting", "mig-manager")
    assert "MIG Manager" in machine.command("all-1g.10gb").stdout
    assert machine.layouts() == [None, None]

    # Its own change of mode fails while any other process has NVML open.
    alone = ["flock", "--nonblock", machine.root / "trouble-nvml.clients", "true"]
    eventually(lambda: subprocess.run(alone).returncode == 1)
    machine.label("nvidia.com/gpu.deploy.device-plugin=paused-for-mig-change")
    eventually(lambda: subprocess.run(alone).returncode == 0)
    assert "MIG Manager is changing" in machine.agent.component("nvidia.driver")["message"]
    machine.offers({})
    machine.label("nvidia.com/gpu.deploy.device-plugin=true")
    machine.offers({GPU: 2})

    machine.label("nvidia.com/gpu.deploy.mig-manager-")
    machine.reaches("success")
    machine.offers({SMALL: 14})
