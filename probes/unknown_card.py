"""What a snapshot needs of a card that has no profile yet, so that one can be written and tried on it."""

from __future__ import annotations

import stat

from msgspec.structs import replace

from probes.observer import Observer
from probes.pci import DEVICES, PciAddress
from probes.profile import Match, Pci, Profile
from probes.root import HostRoot

_DEV_GLOBS = ("/dev/*", "/dev/*/*")


def visit_card(host: HostRoot, address: PciAddress) -> bool:
    """Records what a minimal profile would read of the card. False if there is no such card.

    The driver's own files are only listed: reading an unknown one may have effects.
    """
    vendor, kind = (
        text and text.removeprefix("0x")
        for text in host.at(f"{DEVICES}/{address}").texts(("vendor", "class"))
    )
    if not (vendor and kind):
        return False
    match = Match(role="accelerator", classes=(kind,))
    Observer(host, [Profile("unknown", Pci(vendor, (match,)), standalone=True)], {}).observe()
    unrecorded = replace(host, recording=None)
    for path in (path for pattern in _DEV_GLOBS for path in unrecorded.glob(pattern)):
        found = unrecorded.stat(path, follow=False)
        if found and stat.S_ISCHR(found.st_mode):
            host.stat(path)
        elif found and stat.S_ISREG(found.st_mode) and not host.live:  # in a snapshot it stands for a node
            host.text(path)
    return True
