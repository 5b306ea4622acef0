"""Whether a host has a kubelet at all. Without one the agent skips gRPC, which is a third of its memory."""

from __future__ import annotations

import asyncio
import os

from agent.concurrency.tasks import wait_for_event
from agent.configuration.settings import KubeletPaths
from agent.kubelet.inotify import DirectoryWatch

KUBELET_SOCKET = "kubelet.sock"
_POLL = 2.0  # inotify does not report a file system that is mounted over the path


def has_had_kubelet(paths: KubeletPaths) -> bool:
    """Whether a kubelet's directories exist. It makes them at its first start, and they outlast a reboot."""
    return os.path.lexists(paths.device_plugins) or os.path.lexists(paths.root)


async def first_kubelet(paths: KubeletPaths) -> None:
    """Waits for a kubelet's first start. No pod holds a device yet, so importing gRPC this late is safe."""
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
