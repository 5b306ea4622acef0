"""systemd's notification protocol: a datagram to $NOTIFY_SOCKET."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
            sender.sendto(
                message.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address
            )


async def feed_watchdog(alive: Callable[[], bool]) -> None:
    """Pings systemd's watchdog while `alive`: the kubelet waits for ever on a frozen agent's Allocate."""
    interval = int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6 / 4
    if not interval:
        await asyncio.Event().wait()
    while True:
        if alive():
            notify("WATCHDOG=1")
        await asyncio.sleep(interval)
