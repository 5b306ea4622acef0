"""A MIG layout on the real kernel, kubelet and containerd. tests/lab/test_layouts.py has the other cases."""

import json

from tests.lab.machine import ALLOCATABLE, OPEN_NODES, becomes, soon

LABEL, STATE = "nvidia.com/mig.config", "nvidia.com/mig.config.state"
GPU, HALF = "nvidia.com/gpu", "nvidia.com/mig-3g.40gb"
FILE = "/etc/accelnode/mig.yaml"
LAYOUTS = """\
version: v1
mig-configs:
  second-in-two:
    - devices: [0]
      mig-enabled: false
    - devices: [1]
      device-filter: ["0x233010DE"]
      mig-enabled: true
      mig-devices: {"3g.40gb": 2}
"""
SPLIT = ALLOCATABLE | {GPU: "1", HALF: "2"}


def test_a_mig_layout_changes_under_a_pod_survives_a_reboot_and_gives_a_pod_one_instance(node, cluster):
    def ask(name, allocatable):
        cluster.kubectl("label", "node", "lab", "--overwrite", f"{LABEL}={name}")
        becomes(lambda: node.component("nvidia.mig").get("message"), f"the layout {name} is in place")
        becomes(lambda: (cluster.labels().get(STATE), node.allocatable()), ("success", allocatable))

    def given(name):
        """The NVIDIA device nodes that the pod could open, and its NVIDIA_VISIBLE_DEVICES."""
        lines = node.pod_log(name).splitlines()
        (device,) = (line.partition("=")[2] for line in lines if line.startswith("DEVICE="))
        return {line for line in lines if line.startswith("/dev/nvidia")}, device

    def start(name, resource):
        keep = (
            "for each in /dev/nvidia[0-9] /dev/nvidia-caps/*; do [ ! -c $each ] || sleep 9999 <$each & done"
        )
        node.create_pod(name, {resource: 1}, f"{OPEN_NODES}; echo DEVICE=$NVIDIA_VISIBLE_DEVICES; {keep}")

    node.write(FILE, LAYOUTS)
    nvidia = {"migStrategy": "mixed", "migLayouts": {"enabled": True, "file": FILE}}
    node.configure(vendors={"nvidia": nvidia}, maintenance={"force": True}, allocation={"delivery": "mounts"})
    try:
        becomes(lambda: node.reason("nvidia.mig"), "no-layout")
        for name in ("one", "two"):
            start(name, GPU)
        # The second GPU on the bus is in domain 2.
        moves, stays = sorted(("one", "two"), key=lambda name: given(name)[1], reverse=True)
        life = node.life(stays)
        assert f"Pods to move: default/{moves}" in node.sh("accelnode mig second-in-two --dry-run")

        ask("second-in-two", SPLIT)
        assert (node.pods(), node.life(stays), cluster.is_cordoned()) == ([stays], life, False)
        becomes(lambda: cluster.labels().get(f"{HALF}.count"), "2")
        start("half", HALF)
        nodes, device = given("half")
        capabilities = sorted(int(each.rpartition("cap")[2]) for each in nodes if "nvidia-caps" in each)
        assert (len(capabilities), capabilities[1] - capabilities[0], device[:4]) == (2, 1, "MIG-")
        assert len({each for each in nodes if each[len("/dev/nvidia") :].isdecimal()}) == 1
        assert device in node.sh("cat /var/run/cdi/*nvidia*")
        soon(
            lambda: any(
                'pod="half"' in line and "3g.40gb" in line for line in node.get("/metrics").splitlines()
            )
        )

        first, uid = node.boot_id(), node.pod("half")["metadata"]["uid"]
        # Pod sandboxes ignore SIGTERM, and systemd would wait 90 s for them.
        node.write("/etc/systemd/system.conf.d/lab.conf", "[Manager]\nDefaultTimeoutStopSec=15s\n")
        cluster.kubectl("delete", "pod", stays)
        node.sh("systemctl daemon-reload; sync; systemctl --no-block reboot")
        soon(lambda: node.boot_id() != first)
        node.sh("mount -t 9p -o trans=virtio share /mnt")
        becomes(lambda: cluster.node()["status"]["nodeInfo"]["bootID"], node.boot_id())
        ask("second-in-two", SPLIT)
        assert device in node.registered_ids(HALF)
        assert "evict" not in json.dumps(node.pod("half")["status"]).lower()
        assert node.pod("half")["metadata"]["uid"] == uid

        # Unloading the driver removes the instances too.
        assert "done: " in node.sh("accelnode reload nvidia")
        assert node.sh("ls -d /proc/driver/nvidia/capabilities/*/mig/gi*/ci0 | wc -l") == "2"
        ask("second-in-two", SPLIT)
        start("after", HALF)
        assert given("after")[1] in node.registered_ids(HALF)
    finally:
        cluster.kubectl("delete", "pods", "--all")
        ask("all-disabled", ALLOCATABLE)
        cluster.kubectl("label", "node", "lab", f"{LABEL}-")
        node.sh(f"rm {FILE}")
