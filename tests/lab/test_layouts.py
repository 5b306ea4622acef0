"""MIG layouts, with a whole agent and the real API server. test_mig_layout.py adds a real kubelet."""

import json
import shutil
import signal
import subprocess

import pytest

from agent.persistence.memory import LAYOUT_STEPS
from tests.lab.mig_machine import FIRST, GPU, LABEL, LARGE, LAYOUTS, LEASES, SECOND, SMALL, STATE, Machine
from tests.soak.host import write
from tests.support import mig
from tests.support.agent import accelnode, report
from tests.support.waiting import becomes, eventually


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


def occupy_the_lease(cluster):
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


def test_a_label_changes_one_card_and_moves_only_its_pod(machine, cluster):
    machine.start()
    machine.offers({GPU: 2})
    becomes(lambda: machine.agent.reason("nvidia.mig"), "no-layout")
    assert STATE not in cluster.labels(machine.name)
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


def test_an_impossible_change_is_refused_before_anything_is_touched(machine, cluster):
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
    machine.ask("all-disabled")  # already in effect
    assert (len(lists), machine.evicted(), machine.layouts(), machine.leases()) == (count, [], [None] * 2, [])
    assert not any(each["spec"].get("unschedulable") for each in cluster.history(machine.name, version))
    assert any("takes 8 compute slices" in event["message"] for event in cluster.events(machine.name))


def test_a_reboot_restores_the_layout_with_no_lease_no_eviction_and_no_whole_card(machine, cluster):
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
    assert machine.command("all-1g.10gb").stdout.endswith("done: the layout all-1g.10gb is in place.\n")
    assert [file.stat().st_mtime_ns for file in machine.root.glob("trouble-nvml.mig-*")] == stamps


def test_a_change_waits_for_the_lease_and_a_new_label_cancels_it(machine, cluster):
    occupy_the_lease(cluster)
    machine.start()
    machine.offers({GPU: 2})
    machine.add_pod("user", GPU, FIRST.id)
    machine.ask("all-balanced", "pending")
    machine.says("other nodes hold the Leases")
    assert (machine.healthy(GPU), machine.evicted()) == ([FIRST.id, SECOND.id], [])

    cluster.kubectl("delete", *LEASES, "--all")
    becomes(machine.evicted, ["user"])
    machine.ask("all-disabled")
    machine.offers({GPU: 2})
    assert (machine.layouts(), cluster.is_cordoned(machine.name)) == ([None, None], False)
    becomes(machine.leases, [])


def test_a_change_resumes_after_a_kill_at_every_step_and_in_the_middle_of_a_card(machine, cluster):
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
            assert "cut short at apply" in accelnode("cleanup", *machine.agent.common, *machine.local).stderr
            machine.trouble("")
    assert tuple(killed) == LAYOUT_STEPS
    machine.start()
    machine.reaches("success")
    machine.offers({SMALL: 4, "nvidia.com/mig-2g.20gb": 2, LARGE: 2})
    assert not cluster.is_cordoned(machine.name)
    becomes(machine.leases, [])


# A sitecustomize.py. Kills the agent as soon as it has saved a journal step that $SPARE does not list.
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


def test_a_failure_half_way_is_reported_card_by_card_and_stops_the_rollout(machine, cluster):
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
    machine.start()  # a restart neither retries the failed layout nor forgets it
    assert "wins over a command" in machine.command("all-disabled").stdout
    assert machine.agent.component("nvidia.mig")["message"] == message
    assert machine.command("all-1g.10gb").returncode == 0
    machine.offers({SMALL: 14})
    becomes(machine.leases, [])


def test_a_mode_that_needs_a_reset_asks_for_a_reboot_and_is_finished_after_it(machine):
    machine.start()
    machine.offers({GPU: 2})
    machine.trouble(f"mig-needs-reset@{SECOND.address}")
    message = machine.ask("all-3g.40gb", "failed", "mig-reboot-required")
    assert f"needs a reboot: {SECOND.address} now has MIG off (on after a reboot)" in message
    machine.offers({LARGE: 2})
    machine.add_pod("survivor", LARGE, machine.healthy(LARGE)[0])
    machine.reboot()
    machine.trouble("")
    machine.start()
    machine.offers({LARGE: 4})
    machine.reaches("success")
    assert machine.evicted() == []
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


def test_the_label_overrides_the_groups_layout_and_a_change_by_hand_is_undone(machine):
    config = {"vendors": {"nvidia": {"migLayouts": {"default": "all-3g.40gb"}}}}
    machine.configure(nodeGroups=[{"name": "split", "selector": {"pool": "split"}, "config": config}])
    machine.label("pool=split")
    machine.start()
    machine.offers({LARGE: 4})
    machine.ask("second-in-two")
    machine.label(f"{LABEL}-")
    machine.says("the layout all-3g.40gb is in place")

    mig.layout_file(machine.root / "trouble-nvml", FIRST.address).write_text("mode 1 1\n")
    shutil.rmtree(machine.root / "proc/driver/nvidia/capabilities/gpu0")
    machine.host.announce(FIRST)
    becomes(machine.layouts, [{"3g.40gb": 2}] * 2, 60)


def test_the_agent_leaves_layouts_alone_where_the_mig_manager_runs(machine, cluster):
    machine.label("nvidia.com/gpu.deploy.mig-manager=true", f"{LABEL}=all-1g.10gb", f"{STATE}=rebooting")
    machine.start()
    machine.offers({GPU: 2})
    machine.reaches("rebooting", "mig-manager")
    assert "MIG Manager" in machine.command("all-1g.10gb").stdout
    assert machine.layouts() == [None, None]

    # The MIG Manager's change of mode fails while any other process has NVML open.
    alone = ["flock", "--nonblock", machine.root / "trouble-nvml.clients", "true"]
    eventually(lambda: subprocess.run(alone).returncode == 1)
    machine.label("nvidia.com/gpu.deploy.device-plugin=paused-for-mig-change")
    eventually(lambda: subprocess.run(alone).returncode == 0)
    eventually(lambda: "MIG Manager is changing" in machine.agent.component("nvidia.driver")["message"])
    machine.offers({})
    machine.label("nvidia.com/gpu.deploy.device-plugin=true")
    machine.offers({GPU: 2})

    machine.label("nvidia.com/gpu.deploy.mig-manager-")
    machine.reaches("success")
    machine.offers({SMALL: 14})


def test_a_mig_manager_found_only_by_its_process_keeps_its_state_label(machine, cluster):
    write(machine.root / "proc/1/comm", "systemd")
    write(machine.root / "proc/77/comm", "nvidia-mig-mana")
    machine.label(f"{LABEL}=all-1g.10gb", f"{STATE}=rebooting")
    version = cluster.node(machine.name)["metadata"]["resourceVersion"]
    machine.start()
    machine.reaches("rebooting", "mig-manager")
    machine.label(f"{LABEL}=all-balanced")
    eventually(lambda: '"name": "all-balanced"' in (machine.agent.state_dir / "state.json").read_text())
    machine.offers({GPU: 2})
    assert {each["metadata"]["labels"].get(STATE) for each in cluster.history(machine.name, version)} == {
        "rebooting"
    }


def test_a_hold_cancels_the_change_and_releases_the_lease(machine, cluster):
    machine.start()
    machine.offers({GPU: 2})
    machine.add_pod("user", GPU, FIRST.id)
    machine.ask("all-balanced", "pending")
    becomes(machine.evicted, ["user"])
    cluster.annotate(machine.name, "accelnode.io/hold=debugging")
    becomes(lambda: (machine.leases(), cluster.is_cordoned(machine.name)), ([], False))
    machine.offers({GPU: 2})
    machine.reaches("pending")


def test_a_gpu_that_leaves_the_bus_gives_no_other_its_index_and_a_snapshot_agrees(machine, tmp_path):
    machine.label(f"{LABEL}=second-in-two")
    machine.start()
    machine.offers({GPU: 1, LARGE: 2})
    machine.reaches("success")
    accelnode("snapshot", archive := tmp_path / "host.tar.gz", *machine.agent.common, check=True)
    devices = report("status", "--host-root", archive)["vendors"][0]["devices"]
    assert [each["state"] for each in devices] == ["ready", "ready"]

    machine.host.plug(FIRST, False)
    machine.offers({LARGE: 2})
    assert machine.command("second-in-two", "--dry-run").stdout.endswith("2 x 3g.40gb\nNothing to change.\n")


def test_instances_without_their_nodes_are_no_success(machine):
    write(machine.root / "dev/nvidia-caps", "not a directory")
    machine.label(f"{LABEL}=all-1g.10gb")
    machine.start()
    machine.says("their nodes are not all there yet")
    machine.reboot()
    for card in (FIRST, SECOND):  # as if another program had made them, so that there is no change to verify
        mig.set_layout(machine.root / "trouble-nvml", card.address, *["1g.10gb"] * 7)
    for path, minor in (("gi7", 66), ("gi7/ci0", 67)):
        write(
            machine.root / f"proc/driver/nvidia/capabilities/gpu0/mig/{path}/access",
            f"DeviceFileMinor: {minor}",
        )
    machine.start()
    machine.says("/dev/nvidia-caps/nvidia-cap66 is missing")
    machine.reaches("pending")


@pytest.mark.parametrize(
    ("trouble", "result", "offered"), [("", "done", 14), (f"mig-room=3@{SECOND.address}", "failed", 7)]
)
def test_a_reload_ends_when_the_layout_is_back_and_fails_without_it(
    machine, cluster, trouble, result, offered
):
    machine.allow_reloads(trouble)
    machine.label(f"{LABEL}=all-1g.10gb")
    machine.start()
    machine.reaches("success")
    cluster.annotate(machine.name, "accelnode.io/reload.nvidia=one")
    status = "accelnode.io/reload-status.nvidia"
    eventually(lambda: cluster.annotations(machine.name).get(status, "").startswith(f"one: {result}: "), 90)
    machine.offers({SMALL: offered})
    becomes(
        lambda: (len(machine.leases()), cluster.is_cordoned(machine.name)), (int(result == "failed"), False)
    )


def test_a_card_that_is_bound_again_is_compared_again_though_nothing_about_it_differs(machine):
    machine.host.reuses_inodes = True
    machine.label(f"{LABEL}=all-disabled")
    machine.start()
    machine.reaches("success")
    for bound, offered in ((False, {}), (True, {GPU: 2})):
        machine.agent.process.send_signal(signal.SIGSTOP)  # so that it sees both cards change at once
        for card in (FIRST, SECOND):
            machine.host.bind(card, bound)
        machine.agent.process.send_signal(signal.SIGCONT)
        machine.offers(offered)
    machine.reaches("success")


def test_a_change_that_waits_for_a_reload_is_no_success_meanwhile(machine, cluster):
    machine.label(f"{LABEL}=second-in-two")
    machine.start()
    machine.reaches("success")
    occupy_the_lease(cluster)
    cluster.annotate(machine.name, "accelnode.io/reload.nvidia=one")
    eventually(lambda: machine.agent.reason("nvidia.reload") == "reloading")
    machine.file.write_text(LAYOUTS.replace("3g.40gb: 2", "1g.10gb: 7"))
    machine.agent.process.send_signal(1)
    assert "after the reload" in machine.reaches("pending")["message"]
