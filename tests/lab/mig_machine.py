"""A whole agent on a made-up host with two GPUs of the stand-in NVML, and a Node on the real API server.

No kubelet ends this Node's pods, which lets a test say how long an eviction takes.
"""

import json
import secrets
import shutil
import subprocess
import threading
import time
from pathlib import Path

from tests.soak.hardware import NVIDIA, Card
from tests.soak.host import Host, write
from tests.support import mig
from tests.support.agent import Agent, accelnode
from tests.support.waiting import becomes, eventually

CARDS = FIRST, SECOND = [Card(NVIDIA, number, 0, 0x10 + 2 * number) for number in range(2)]
LABEL, STATE = "nvidia.com/mig.config", "nvidia.com/mig.config.state"
# The state label's value -> the component's state. Only NVIDIA's MIG Manager writes `rebooting`.
STATES = {"pending": "waiting", "success": "ready", "failed": "failed", "rebooting": "skipped"}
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
# Stands in for rmmod and modprobe in the host's root: creates /asked-NAME, and exits once that is deleted.
MODULE_TOOL = r"""
#include <libgen.h>
#include <stdio.h>
#include <unistd.h>
int main(int count, char **words) {
    char path[99];
    sprintf(path, "/asked-%s", basename(words[0]));
    fclose(fopen(path, "w"));
    while (!access(path, F_OK)) usleep(20000);
}
"""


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
        """An H100 loses its instances and its MIG mode in a reboot. A pending mode takes effect."""
        self.agent.stop()
        self.kubelet.stop()
        self._lose_instances()
        write(self.root / "proc/sys/kernel/random/boot_id", secrets.token_hex(16))
        self.kubelet.start()

    def _lose_instances(self):
        for card in CARDS:
            file = mig.layout_file(self.root / "trouble-nvml", card.address)
            is_pending = file.exists() and file.read_text().startswith("mode 0 1")
            file.write_text("mode 1 1\n" if is_pending else "mode 0 0\n")
        shutil.rmtree(self.root / "proc/driver/nvidia/capabilities", ignore_errors=True)

    def allow_reloads(self, trouble):
        """Fakes rmmod and modprobe. An unload removes the instances and gives the stand-in NVML `trouble`."""
        self.host.reuses_inodes = True  # so the new binding looks like the old
        (tools := self.root / "usr/sbin").mkdir()
        for name in ("rmmod", "modprobe"):
            subprocess.run(
                ["cc", "-static", "-xc", "-", "-o", tools / name], input=MODULE_TOOL, text=True, check=True
            )
        for name in NVIDIA.modules:
            write(self.root / f"lib/modules/6.8.0-soak/updates/{name}.ko", Path("/usr/bin/true").read_bytes())

        def serve():
            while self.root.exists():
                for asked in self.root.glob("asked-*"):
                    if asked.name == "asked-rmmod":
                        self._lose_instances()
                        self.trouble(trouble)
                    self.host.load(NVIDIA, asked.name == "asked-modprobe")
                    asked.unlink()
                time.sleep(0.05)

        threading.Thread(target=serve, daemon=True).start()

    def trouble(self, words):
        self.host.trouble_library(NVIDIA, words)

    def layouts(self):
        return [mig.layout_of(self.root / "trouble-nvml", card.address) for card in CARDS]

    def label(self, *labels):
        self.cluster.kubectl("label", "node", self.name, "--overwrite", *labels)

    def reaches(self, state, reason=None):
        """Waits for the label and for /status, since either can show a change first."""

        def holds():
            verdict = self.agent.component("nvidia.mig")
            assert self.cluster.labels(self.name).get(STATE) == state, verdict
            assert verdict["state"] == STATES[state], verdict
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
        eventually(lambda: self.cluster.kubectl("create", "-f", "-", stdin=pod))  # needs the ServiceAccount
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
