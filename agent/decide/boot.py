"""Whether the kubelet's start should be delayed after a reboot."""

from __future__ import annotations

from agent.state import KubeletFacts, NodeState


def pods_await_devices(state: NodeState, kubelet: KubeletFacts | None) -> bool:
    """Whether a device that a pod had before the reboot is still coming up, as when its firmware starts.

    The kubelet rejects that pod for good unless the device is healthy in the first list.
    """
    if kubelet is None or kubelet.present:
        return False
    for vendor in state.vendors:
        if (layout := vendor.components.get("mig")) and layout.state == "waiting" and kubelet.holdings:
            return True  # the resources of its MIG devices are not even known yet
        parts = (vendor.components.get("driver"), vendor.components.get("fabric"))
        if any(part and part.state == "waiting" for part in parts):
            healthy = {(o.resource, d.id) for o in vendor.offers for d in o.devices.values() if d.healthy}
            holdings = (each for each in kubelet.holdings if each.resource in vendor.resources)
            if any((each.resource, name) not in healthy for each in holdings for name in each.ids):
                return True
    return False
