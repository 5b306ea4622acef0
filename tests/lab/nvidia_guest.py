"""The guest in which NVIDIA's own driver has an emulated A100, with a cluster of its own."""

import json

from tests.lab.control_plane import ControlPlane
from tests.lab.machine import Guest, becomes

GPU = "nvidia.com/gpu"
ADDRESS = "0001:00:01.0"


class NvidiaControlPlane(ControlPlane):
    address = service_address = "10.97.0.1"


class NvidiaGuest(Guest):
    layer = "nvidia_guest"
    forwarded = {2222: 2223}
    direct = ()
    kernel_options = f"{Guest.kernel_options} memmap=64M$0x60000000"  # the RAM behind the card's BARs

    def json(self, command):
        return json.loads(self.attempt(f"accelnode {command} -o json")[1])

    def findings(self):
        return {finding["code"]: finding for finding in self.status()["findings"]}

    def offer_the_gpu(self, delivery):
        """The GPU cannot initialise, so it is offered only with `health.observeOnly`.

        Each delivery has a different replica count, which shows when the edit has taken effect.
        """
        replicas = {"cdi": 4, "mounts": 5}[delivery]
        self.configure(
            health={"observeOnly": True},
            allocation={"delivery": delivery},
            vendors={"nvidia": {"replicas": replicas}},
        )
        becomes(lambda: self.allocatable().get(GPU), str(replicas))

    def run_pod(self, image, script, **main):
        """What the script printed, in a pod with the GPU."""
        self.create_pod("gpu", {GPU: 1}, script, then="true", main={"image": image, **main})
        try:
            return self.pod_log("gpu").removesuffix("FINISHED").strip()
        finally:
            self.cluster.kubectl("delete", "pod", "gpu")
