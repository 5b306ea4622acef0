"""The two ways in which amdgpu lets a NIC reach a card's memory."""

from __future__ import annotations

import re
import zlib
from typing import BinaryIO

from probes.kernel import Kernel
from probes.root import HostRoot, read_up_to

# The RDMA stack has moved its list of clients twice.
_CLIENTS = tuple(f"{parent}/memory_peers/amdkfd" for parent in ("/sys/kernel/mm", "/sys/kernel", "/sys"))
_CONFIGS = ("/boot/config-{}", "/lib/modules/{}/config", "/usr/lib/modules/{}/config", "/proc/config.gz")
_CONFIG_BYTES = 4 << 20
_OPTION = re.compile(rb"\n(CONFIG_(?:DMABUF_MOVE_NOTIFY|PCI_P2PDMA)=y)(?=\n)")
_RDMA_IMPORTS = (5, 12)
_MAINLINE_EXPORTS = (6, 4)
_ALWAYS_NOTIFIES = (7, 1)  # DMABUF_MOVE_NOTIFY is no option any more


def is_amds_build(host: HostRoot, kernel: Kernel) -> bool:
    """Whether amdgpu is AMD's build. The in-tree one has neither a version nor the amdkcl module."""
    return "amdkcl" in (kernel.modules or ()) or host.exists("/sys/module/amdgpu/version")


def peer_client(host: HostRoot, kernel: Kernel) -> bool | None:
    """True if amdkfd is a registered peer-memory client, and False for the in-tree driver, which has none.

    None for AMD's build, which tries to register whenever a job starts, so an idle host may show no client.
    """
    if any(map(host.exists, _CLIENTS)):
        return True
    return None if is_amds_build(host, kernel) else False


def has_dmabuf(host: HostRoot, kernel: Kernel) -> bool:
    """Whether ROCm can export DMA-BUFs, which takes two kernel options. False if no config is readable."""
    if kernel.version < (_RDMA_IMPORTS if is_amds_build(host, kernel) else _MAINLINE_EXPORTS):
        return False
    for path in _CONFIGS:
        options = host.excerpt(path.format(kernel.release), _options_set, _CONFIG_BYTES)
        if options is not None:
            notifies = b"MOVE_NOTIFY" in options or kernel.version >= _ALWAYS_NOTIFIES
            return notifies and b"P2PDMA" in options
    return False


def _options_set(file: BinaryIO) -> bytes:
    text = read_up_to(file, _CONFIG_BYTES)
    if text.startswith(b"\x1f\x8b"):
        try:
            text = zlib.decompressobj(wbits=31).decompress(text, _CONFIG_BYTES)
        except zlib.error:
            return b""
    return b"\n".join(sorted(set(_OPTION.findall(b"\n" + text + b"\n"))))
