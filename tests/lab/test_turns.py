"""Three agents take turns on the real API server.

They share the guest's kernel, so each has a Node and a vendor of its own. No kubelet ends the pods of
these Nodes, which lets the test say how long a turn lasts.
"""

import json

import pytest

from agent.cluster.turns import Turns
from agent.config import MaintenanceConfig
from tests.lab.machine import soon, turns

RESOURCES = {"cambricon": "cambricon.com/mlu", "hygon": "hygon.com/dcu", "moffett": "moffett.ai/spu"}
LEASES = "leases", "--namespace=accelnode"


@pytest.fixture
def fleet(agentless, cluster):
    try:
        for name, resource in RESOURCES.items():
            config = {
                "nodeName": name,
                "kubeconfig": "/etc/kubernetes/accelnode.conf",
                "listen": "127.0.0.1:0",
                **dict.fromkeys(
                    ("stateDir", "runDir", "cdiDir", "kubeletDir", "devicePluginDir"), f"/tmp/{name}"
                ),
                "vendors": {each: {"enabled": each == name} for each in (*RESOURCES, "nvidia", "mellanox")},
                "metrics": {"enabled": False},
                "maintenance": {"force": True, "leaseSeconds": 30},
            }
            cluster.create("v1", "Node", name)
            agentless.create_pod(name, {resource: 1}, "true", nodeName=name)
            agentless.write(f"/tmp/{name}.yaml", json.dumps(config))
            agentless.sh(
                f"systemd-run --unit {name} /opt/accelnode/bin/accelnode run --config /tmp/{name}.yaml"
            )
        yield agentless
    finally:
        for name in RESOURCES:
            print(
                agentless.attempt(f"systemctl stop {name}; journalctl -u {name} -n 25; rm -r /tmp/{name}")[1]
            )
        cluster.kubectl("delete", "pods", "--all", "--force")
        cluster.kubectl("delete", "nodes", "--ignore-not-found", *RESOURCES)
        cluster.kubectl("delete", *LEASES, "--all")


def test_one_node_goes_at_a_time_and_silence_or_a_failure_stops_the_rest(fleet, cluster):
    def says(name, text):
        def check():
            assert text in cluster.annotations(name).get(f"accelnode.io/reload-status.{name}", "")
            return True

        soon(check)

    def cordoned():
        return [name for name in RESOURCES if cluster.is_cordoned(name)]

    for name in RESOURCES:
        cluster.annotate(name, f"accelnode.io/reload.{name}=v2")
    (first,) = soon(cordoned)
    for name in RESOURCES:
        says(name, "to end" if name == first else "other nodes have their turn")
    assert cordoned() == [first]
    cluster.kubectl("delete", "pod", first, "--force")
    says(first, "v2: done")

    (second,) = soon(cordoned)
    (third,) = RESOURCES.keys() - {first, second}
    fleet.sh(f"systemctl kill --signal STOP {second}")
    says(third, f"{second} has fallen silent")
    fleet.sh(f"systemctl kill --signal CONT {second}")
    fleet.tell("/cancel-reload", f"/tmp/{second}")
    says(third, f"{second} failed (it was cancelled)")
    turns(cordoned, [])

    cluster.kubectl("delete", "pod", third, "--force")
    cluster.kubectl("delete", *LEASES, "accelnode-reload-0")
    says(third, "v2: done")
    assert (cordoned(), cluster.kubectl("get", *LEASES, "--output=name")) == ([], "")


def test_as_many_nodes_go_at_once_as_are_allowed(cluster):
    api, config = cluster.api(cluster.tokens["accelnode"]), MaintenanceConfig(max_parallel=2)
    first, second, third = (Turns(api, name, config) for name in ("first", "second", "third"))
    try:
        assert [each.take() for each in (first, second, third)] == [None, None, "other nodes have their turn"]
        first.give_up()
        assert third.take() is None
        third.give_up()
        second.renew("it broke")
        assert "second failed (it broke)" in first.take()  # although a slot is free
    finally:
        cluster.kubectl("delete", *LEASES, "--all")
