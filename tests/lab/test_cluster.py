"""Publishing, against the real API server. The agent runs outside the guest, on a snapshot."""

import json
from functools import partial
from types import SimpleNamespace

import pytest

from agent.cli.control import ask
from agent.cluster import cordon
from agent.cluster.node import Node
from agent.configuration.schema import ReloadOptions
from agent.local.store import Store
from agent.persistence.memory import Memory, Reload
from tests.support.agent import accelnode
from tests.support.waiting import becomes, eventually

NO_GRACE = "labels: {graceSeconds: 0}"


def test_labels_outlive_the_agent_and_a_restart_writes_nothing(world, cluster, host):
    world.create({"team": "a"})
    world.start()
    eventually(
        lambda: cluster.condition(world.name).get("status") == "True" and len(cluster.events(world.name)) == 3
    )
    published, writes = cluster.labels(world.name), cluster.agent_writes()
    assert published == {"team": "a", **world.agent.status()["labels"]}

    world.agent.stop()
    assert cluster.labels(world.name) == published
    world.start()
    # Restoring this label shows that the new agent has compared everything else.
    world.label("kubectl", "accelnode.io/nvidia.count=9")
    world.reaches("accelnode.io/nvidia.count", "1")
    assert cluster.agent_writes() == writes + 1


def test_a_new_boot_corrects_the_flags_at_once(world, cluster, host):
    world.create()
    world.start()
    world.reaches("accelnode.io/wait", "false")
    world.agent.stop()
    host.boot("second")
    host.unload("nvidia_peermem", "nvidia_uvm", "nvidia")
    world.start("labels: {graceSeconds: 3600}")
    world.reaches("accelnode.io/wait", "true")
    becomes(lambda: cluster.condition(world.name).get("status"), "False")
    assert cluster.labels(world.name)["network.nvidia.com/operator.mofed.wait"] == "false"


def test_a_label_family_yields_to_its_owner_and_deletes_nothing(world, cluster, host):
    world.create()
    world.start(NO_GRACE)
    world.reaches("nvidia.com/gpu.count", "1")
    world.label("gpu-feature-discovery", "nvidia.com/gfd.timestamp=1", "nvidia.com/gpu.product=theirs")
    host.add_gpu("0000:47:00.0", 1)
    host.add_mlu()
    world.reaches("accelnode.io/nvidia.count", "2")
    world.reaches("feature.node.kubernetes.io/pci-cabc.present", "true")  # other families still update
    labels = cluster.labels(world.name)
    assert (labels["nvidia.com/gpu.product"], labels["nvidia.com/gpu.count"]) == ("theirs", "1")
    assert labels["nvidia.com/gpu.present"] == "true"


def test_a_key_that_a_person_set_is_left_alone_unless_the_family_is_on(world, cluster):
    world.create({"nvidia.com/gpu.product": "mine"})
    world.start()
    world.reaches("nvidia.com/gpu.count", "1")
    assert cluster.labels(world.name)["nvidia.com/gpu.product"] == "mine"
    world.agent.stop()
    world.start("labels: {families: {gpuFeatureDiscovery: on, nfd: off}}")
    world.reaches("nvidia.com/gpu.product", "NVIDIA-A100-SXM4-40GB")
    assert not [key for key in cluster.labels(world.name) if key.startswith("feature.node")]


def test_the_startup_taint_goes_only_when_drivers_are_verified(world, cluster, host):
    def taints():
        return {
            taint["key"] for taint in cluster.node(world.name)["spec"]["taints"] if "example" in taint["key"]
        }

    host.unload("nvidia_peermem", "nvidia_uvm")
    world.create(taints=["example.com/starting", "example.com/other"])
    world.start("cluster: {startupTaint: example.com/starting}")
    eventually(lambda: cluster.condition(world.name).get("status") == "False")
    assert taints() == {"example.com/starting", "example.com/other"}
    host.load("nvidia_uvm")  # peer memory is still missing, and holds nothing up
    becomes(taints, {"example.com/other"})


def test_a_node_that_comes_late_or_is_recreated_gets_its_labels(world, cluster):
    world.start()
    becomes(lambda: world.agent.status()["outputs"]["cluster"]["reason"], "no-node")
    for _ in range(2):
        world.create()
        world.reaches("accelnode.io/wait", "false")
        cluster.kubectl("delete", "node", world.name)
        becomes(lambda: world.agent.status()["outputs"]["cluster"]["reason"], "no-node")


def test_local_work_and_a_pause_outlast_the_api_server(world, cluster, host):
    world.create({"nvidia.com/gpu.deploy.device-plugin": "paused-for-driver-upgrade"})
    world.start(NO_GRACE)
    becomes(lambda: world.agent.reason("nvidia.driver"), "installer-at-work")
    world.agent.stop()
    cluster.stop_api_server()
    try:
        world.start(NO_GRACE)
        assert world.agent.reason("nvidia.driver") == "installer-at-work"
        host.add_mlu()
        eventually((world.agent.run_dir / "ready/cambricon").exists)
        becomes(lambda: world.agent.status()["outputs"]["cluster"]["reason"], "api-error")
        assert world.agent.get("/readyz")[0] == 200
    finally:
        cluster.start_api_server()
    world.reaches("accelnode.io/cambricon.wait", "false")
    world.label("kubectl", "nvidia.com/gpu.deploy.device-plugin=true")
    world.reaches("accelnode.io/nvidia.wait", "false")


@pytest.mark.parametrize(
    ("logdir", "ending", "outcome"),
    [
        ("", "deleted", ("Completed", "PodDeleted")),
        ("", "replaced while no agent ran", ("Completed", "PodDeleted")),
        ("", "failed", ("Failed", "PodFailed")),
        ("../kube-system", "", ("Failed", "InvalidLogDir")),
    ],
)
def test_a_monitor_on_a_node_without_cards(world, cluster, host, tmp_path, logdir, ending, outcome):
    def status():
        return cluster.get(f"/apis/accelnode.io/v1alpha1/namespaces/default/podusagemonitors/{world.name}")[
            "status"
        ]

    def create(api_version, kind, spec):
        body = {"apiVersion": api_version, "kind": kind, "metadata": {"name": world.name}, "spec": spec}
        eventually(lambda: cluster.kubectl("create", "-f", "-", stdin=body))

    pod = {"nodeName": world.name, "containers": [{"name": "main", "image": "none"}]}
    config = f"monitors: {{directory: {tmp_path}/usage, minFreePercent: 0}}"
    for address in ("0000:0c:00.0", "0000:0f:00.0"):
        host.remove(f"/sys/bus/pci/devices/{address}")
    world.create()
    world.start(config)
    create("accelnode.io/v1alpha1", "PodUsageMonitor", {"logdir": logdir})
    create("v1", "Pod", pod)
    eventually(lambda: status()["phase"] != "Pending")
    if ending == "failed":
        cluster.kubectl(
            "patch", "pod", world.name, "--subresource=status", "-p", '{"status": {"phase": "Failed"}}'
        )
    if "replaced" in ending:
        world.agent.stop()
    if ending.startswith(("deleted", "replaced")):
        cluster.kubectl("delete", "pod", world.name, "--force")
    if "replaced" in ending:
        create("v1", "Pod", pod)
        world.start(config)
    becomes(lambda: (status()["phase"], status()["reason"]), outcome)
    assert len(list(tmp_path.rglob("*.jsonl"))) == (not logdir)
    cluster.kubectl("delete", "pod", world.name, "--force", "--ignore-not-found")


def test_an_opt_out_and_a_hold_from_before_the_first_start_outlast_the_api_server(world, cluster):
    def observed():
        return world.agent.reason("nvidia.driver"), [hold["reason"] for hold in world.agent.status()["holds"]]

    world.create({"accelnode.io/deploy.nvidia": "false"})
    cluster.annotate(world.name, "accelnode.io/hold.mellanox=new cables")
    world.start()
    becomes(observed, ("opted-out", ["new cables"]))
    world.agent.stop()
    world.agent.start("--node-name", world.name, "--kubeconfig", world.agent.directory / "gone")
    assert observed() == ("opted-out", ["new cables"])


def test_a_cordon_of_ours_is_undone_without_its_journal_unless_a_person_has_renewed_it(world, cluster):
    def leave_a_cordon():
        api = cluster.api(cluster.tokens["accelnode"])
        cordon.cordon(Node.fetch(api, world.name), "to reload nvidia").send(api)

    world.create()
    leave_a_cordon()
    world.start()
    becomes(
        lambda: (cluster.is_cordoned(world.name), cordon.MARK in cluster.annotations(world.name)),
        (False, False),
    )
    world.agent.stop()

    leave_a_cordon()
    cluster.kubectl("uncordon", world.name)
    cluster.kubectl("cordon", world.name)
    world.start()
    becomes(
        lambda: (cluster.is_cordoned(world.name), cordon.MARK in cluster.annotations(world.name)),
        (True, False),
    )


def test_cleanup_takes_back_what_is_ours_and_nothing_else(world, cluster, host):
    theirs = {"team": "a", "nvidia.com/gpu.product": "mine", "accelnode.io/deploy.hygon": "false"}
    host.unload("nvidia_peermem", "nvidia_uvm")  # keeps the startup taint on until the cleanup
    world.create(theirs, taints=["example.com/starting", "example.com/other"])
    cluster.kubectl("cordon", world.name)
    cluster.annotate(world.name, "accelnode.io/reload.nvidia=v2", "example.com/note=kept")
    world.start("cluster: {startupTaint: example.com/starting}")
    eventually(lambda: cluster.condition(world.name))
    assert accelnode("cleanup", *world.agent.common, *world.access).returncode == 0
    taints = [each["key"] for each in cluster.node(world.name)["spec"]["taints"] if "example" in each["key"]]
    assert (cluster.labels(world.name), cluster.condition(world.name)) == (theirs, {})
    assert (taints, cluster.is_cordoned(world.name)) == (["example.com/other"], True)
    assert [key for key in cluster.annotations(world.name) if "kubernetes.io" not in key] == [
        "example.com/note"
    ]


def test_a_reload_falls_back_to_a_drain_of_the_selected_pods_and_backs_out(world, cluster, host):
    """No kubelet ends the pods of this Node, so evicting is never enough."""

    def evicted():
        pods = cluster.get("/api/v1/namespaces/default/pods")["items"]
        return {pod["metadata"]["name"] for pod in pods if "deletionTimestamp" in pod["metadata"]}

    host.module_files("nvidia", "nvidia_uvm", "nvidia_peermem")
    world.create()
    for name, limits in {"user": {"nvidia.com/gpu": 1}, "batch": {}, "web": {}}.items():
        containers = [{"name": "main", "image": "none", "resources": {"limits": limits}}]
        eventually(
            partial(
                cluster.create, "v1", "Pod", name, spec={"nodeName": world.name, "containers": containers}
            )
        )
    try:
        cluster.kubectl("label", "pod", "batch", "tier=batch")
        world.start()
        options = {"force": True, "drain": True, "podSelector": "tier=batch", "timeoutSeconds": 8}
        settings = SimpleNamespace(run_dir=world.agent.run_dir)
        ask(settings, "POST", "/reload", vendor="nvidia", token="t", options=json.dumps(options))
        becomes(lambda: (evicted(), cluster.is_cordoned(world.name)), ({"user"}, True))
        becomes(evicted, {"user", "batch"}, 60)
        eventually(lambda: "back in service" in world.agent.component("nvidia.reload")["message"], 60)
        assert (evicted(), cluster.is_cordoned(world.name)) == ({"user", "batch"}, False)
        assert accelnode("reload", "nvidia", "--cancel", *world.agent.common).returncode == 0
        assert world.agent.component("nvidia.reload") == {}

        options["timeoutSeconds"] = 600
        ask(settings, "POST", "/reload", vendor="nvidia", token="u", options=json.dumps(options))
        eventually(lambda: cluster.is_cordoned(world.name))
        cluster.annotate(world.name, "accelnode.io/hold=wait")
        eventually(lambda: "on hold (wait)" in world.agent.component("nvidia.reload")["message"])
        eventually(lambda: not cluster.is_cordoned(world.name))
    finally:
        cluster.kubectl("delete", "pods", "--all", "--force")


def test_a_stranded_reload_outlasts_a_retry_that_is_refused(world, cluster, host):
    journal = Reload("nvidia", "first", ReloadOptions(), False, "turn", modules=("nvidia_uvm", "nvidia"))
    Store(world.agent.state_dir).save(Memory(reload=journal))
    host.unload("nvidia_peermem", "nvidia_uvm")
    world.create()
    api = cluster.api(cluster.tokens["accelnode"])
    cordon.cordon(Node.fetch(api, world.name), "to reload nvidia").send(api)
    world.start()
    eventually(lambda: "stays out of service" in world.agent.component("nvidia.reload")["message"])
    assert cluster.is_cordoned(world.name)
    host.load("nvidia_uvm", "nvidia_peermem")
    eventually(lambda: "back in service" in world.agent.component("nvidia.reload")["message"])
    assert not cluster.is_cordoned(world.name)
