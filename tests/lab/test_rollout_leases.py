"""Three agents reload one at a time, by Leases on the real API server.

Each has its own Node. They share the guest's kernel, so each one's profile maps the vendor `acme` to a
different driver. No kubelet ends the pods of these Nodes, so a test controls how long a Lease is held.
"""

import json

import pytest

from agent.cluster.reload_leases import ReloadLeases
from agent.configuration.schema import MaintenanceConfig
from tests.lab.machine import becomes, soon

DRIVERS = {
    "one": ("cabc", "1200", "cambricon_drv"),
    "two": ("1d94", "0b40", "hycu"),
    "three": ("1f36", "1200", "unnamed"),
}
SHIPPED = "cambricon", "hygon", "moffett", "nvidia", "mellanox"
LEASES = "leases", "--namespace=accelnode"
# The installCommand. It logs which of the three drivers are unloaded while it runs.
INSTALL = """\
#!/bin/sh
away=$(for each in cambricon_drv hycu unnamed; do test -d /sys/module/$each || echo $each; done)
echo "$1 $2:" $away >>/tmp/installs
test -e /tmp/broken || exit 0
echo "E: Failed to fetch https://user:secret@mirror/acme.deb" >&2
exit 100
"""


@pytest.fixture(scope="module")
def fleet(agentless, cluster):
    try:
        agentless.write("/tmp/install", INSTALL)
        agentless.sh("chmod +x /tmp/install")
        for name, (vendor, kind, module) in DRIVERS.items():
            profile = {
                "name": "acme",
                "pci": {"vendor": vendor, "match": [{"role": "accelerator", "classes": [kind]}]},
                "driver": {"modules": [{"names": [module]}]},
                "resource": {"name": "acme.example/card"},
            }
            config = {
                "nodeName": name,
                "kubeconfig": "/etc/kubernetes/accelnode.conf",
                "listen": "127.0.0.1:0",
                **dict.fromkeys(
                    ("stateDir", "runDir", "cdiDir", "kubeletDir", "devicePluginDir"), f"/tmp/{name}"
                ),
                "vendors": {each: {"enabled": False} for each in SHIPPED}
                | {"acme": {"installCommand": ["/tmp/install", name, "$HOME;%n"]}},
                "metrics": {"enabled": False},
                "maintenance": {"force": True, "leaseSeconds": 30},
            }
            cluster.create("v1", "Node", name, status={"conditions": [{"type": "Ready", "status": "True"}]})
            agentless.write(f"/tmp/{name}/vendors.d/acme.yaml", json.dumps(profile))
            agentless.write(f"/tmp/{name}/config.yaml", json.dumps(config))
            agentless.sh(
                f"systemd-run --unit {name} /opt/accelnode/bin/accelnode run --config /tmp/{name}/config.yaml"
            )
        for name in DRIVERS:
            becomes(lambda name=name: cluster.labels(name).get("accelnode.io/acme.wait"), "false")
        yield agentless
    finally:
        for name in DRIVERS:
            print(agentless.attempt(f"systemctl stop {name}; journalctl -u {name} -n 40")[1])
        agentless.sh(
            f"systemctl stop 'accelnode-shutdown-*'; cd /tmp; rm -rf install* broken {' '.join(DRIVERS)}"
        )
        cluster.kubectl("delete", "pods", "--all", "--force")
        cluster.kubectl("delete", "nodes", "--ignore-not-found", *DRIVERS)
        cluster.kubectl("delete", *LEASES, "--all")


def cordoned(cluster):
    return [name for name in DRIVERS if cluster.is_cordoned(name)]


@pytest.mark.slow
def test_a_rollout_installs_node_by_node_and_a_failed_install_stops_it(fleet, cluster):
    fleet.sh("touch /tmp/broken")
    stopped = cluster.plugin("rollout", "start", "acme", "-o", "json")
    (stop,) = json.loads(stopped.stdout)["stoppedBy"]
    assert (stopped.returncode, stop["lease"]) == (1, "accelnode-reload-0")
    assert "/tmp/install exited with 100 (E: Failed to fetch https://redacted)" in stop["why"]
    soon(lambda: "back in service" in cluster.plugin("rollout", "status").stdout)
    assert (cordoned(cluster), len(fleet.sh("cat /tmp/installs").splitlines())) == ([], 1)

    fleet.sh("rm /tmp/broken")
    resumed = cluster.plugin("rollout", "start", "acme")
    assert (resumed.returncode, resumed.stdout.splitlines()[-1]) == (0, "3 done."), resumed.stderr
    assert all(f"{name}: done: " in resumed.stderr for name in DRIVERS)
    # Each install ran with only its own driver unloaded, and got its arguments unexpanded.
    expected = [f"{name} $HOME;%n: {DRIVERS[name][2]}" for name in (stop["node"], *DRIVERS)]
    assert sorted(fleet.sh("cat /tmp/installs").splitlines()) == sorted(expected)
    assert (cordoned(cluster), cluster.kubectl("get", *LEASES, "--output=name")) == ([], "")


@pytest.mark.slow
def test_an_expired_lease_or_a_cancelled_reload_stops_a_rollout_and_cancel_ends_it(fleet, cluster):
    def standing():
        return json.loads(cluster.plugin("rollout", "status", "acme", "-o", "json").stdout)

    def stops():
        return [f"{each['node']} {each['why']}" for each in standing()["stoppedBy"]]

    def says(name, text):
        soon(lambda: text in cluster.annotations(name).get("accelnode.io/reload-status.acme", ""))

    for name in DRIVERS:
        fleet.create_pod(name, {"acme.example/card": 1}, "true", nodeName=name)
    assert cluster.plugin("rollout", "start", "acme", "--no-wait").returncode == 0
    (first,) = soon(lambda: cordoned(cluster))
    others = sorted(DRIVERS.keys() - {first})
    for name in DRIVERS:
        says(name, "to end" if name == first else "other nodes hold the Leases")
    fleet.sh(f"systemctl kill --signal STOP {first}")
    becomes(stops, [f"{first} has let its Lease expire"])
    says(others[0], f"{first} has let its Lease expire")
    fleet.sh(f"systemctl kill --signal CONT {first}")
    fleet.tell("/cancel-reload", f"/tmp/{first}")
    says(others[0], f"{first} failed (it was cancelled)")
    becomes(lambda: cordoned(cluster), [])

    assert json.loads(cluster.plugin("rollout", "cancel", "acme", "-o", "json").stdout)["calledOff"] == others
    for name in others:
        says(name, ": done: ")  # the previous rollout's outcome, not a refusal
    assert (cordoned(cluster), len(fleet.pods())) == ([], 3)


def test_as_many_nodes_go_at_once_as_are_allowed(cluster):
    api, config = cluster.api(cluster.tokens["accelnode"]), MaintenanceConfig(max_parallel=2)
    first, second, third = (ReloadLeases(api, name, config) for name in ("first", "second", "third"))
    try:
        assert [each.take() for each in (first, second, third)] == [None, None, "other nodes hold the Leases"]
        first.give_up()
        assert third.take() is None
        third.give_up()
        second.renew("it broke")
        assert "second failed (it broke)" in first.take()  # although a slot is free
    finally:
        cluster.kubectl("delete", *LEASES, "--all")
