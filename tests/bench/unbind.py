"""Runs in the lab's guest. Prints the seconds from each unbinding of a card until a device list says so."""

import time
from pathlib import Path

from agent.kubelet.wire import device_plugin as wire
from agent.kubelet.wire import grpc

CARD = "0001:05:00.0"
DRIVER = Path(f"/sys/bus/pci/devices/{CARD}/driver").resolve()

# The kubelet's stream is sent the same lists.
channel = grpc.insecure_channel("unix:/var/lib/kubelet/device-plugins/accelnode-cambricon.sock")
watch = channel.unary_stream(
    "/v1beta1.DevicePlugin/ListAndWatch", response_deserializer=wire.DeviceList.FromString
)
counts = (sum(device.health == "Healthy" for device in each.devices) for each in watch(b"", timeout=400))
for _ in range(7):
    next(count for count in counts if count == 2)
    time.sleep(10)
    began = time.perf_counter()
    (DRIVER / "unbind").write_text(CARD)
    next(count for count in counts if count == 1)
    print(time.perf_counter() - began)
    (DRIVER / "bind").write_text(CARD)
