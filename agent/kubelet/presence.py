"""Whether a host has a kubelet at all. Without one the agent does not load gRPC, a third of its memory."""

from __future__ import annotations

import asyncio
import os

from agent.concurrency.tasks import wait_for_event
from agent.configuration.settings import KubeletPaths
from agent.kubelet.inotify import DirectoryWatch

KUBELET_SOCKET = "kubelet.sock"
_POLL = 2.0  # inotify does not report a file system that is mounted over the path


def has_had_kubelet(paths: KubeletPaths) -> bool:
    """A kubelet makes these directories at its first start, and they outlast a reboot."""
    return os.path.lexists(paths.device_plugins) or os.path.lexists(paths.root)


async def first_kubelet(paths: KubeletPaths) -> None:
    """Returns once the host has had one. No pod can hold a device yet, so loading gRPC then loses no race."""
    changed = asyncio.Event()
    watch = DirectoryWatch(paths.device_plugins, changed.set)
    try:
        while True:
            watch.renew()
            if has_had_kubelet(paths):
                return
            await wait_for_event(changed, _POLL)
    finally:
        watch.close()
