"""Create the device nodes that a driver leaves to user space."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from probes.nodes import DeviceNode, Number, char_link
from probes.root import HostRoot
from probes.vendors.reader import NodeOwner


def repair_node(host: HostRoot, node: DeviceNode, owner: NodeOwner) -> None:
    if not host.live or node.expected is None:
        raise PermissionError(f"{node.path} is not ours to create")
    if not node.usable:
        _make_node(host.locate(node.path, follow=False), node.expected, owner)
    link = host.locate(char_link(node.expected), follow=False)
    if not host.exists(char_link(node.expected)):
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(node.path, "/dev/char"))


def _make_node(path: Path, number: Number, owner: NodeOwner) -> None:
    # Create the node under a temporary name, so that nobody opens it before it has its owner and mode.
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    path.parent.mkdir(exist_ok=True)
    draft.unlink(missing_ok=True)
    os.mknod(draft, stat.S_IFCHR, os.makedev(*number))
    try:
        os.chown(draft, owner.uid, owner.gid)
        draft.chmod(owner.mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
