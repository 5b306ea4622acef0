"""Per-card values that can change while a driver is bound: profile attributes and the reader's findings."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial

from msgspec.structs import replace

from probes.card_reads import CardReads
from probes.kernel_files import NoAnswerError
from probes.pci import PciFunction
from probes.profile import Attribute, Profile
from probes.root import HostRoot
from probes.shapes import DEVICE_ID
from probes.vendors.reader import Description, Identity, VendorReader

_MAX_CHARACTERS = 4096  # a sysfs file's own limit
_MAX_CHIPS = 64


def describe_cards(
    host: HostRoot,
    profile: Profile,
    reader: VendorReader,
    bound: Mapping[str, PciFunction],
    accelerators: Collection[str],
    reads: CardReads,
) -> dict[str, Description]:
    """Each bound card's description. Reads nothing for a vendor with no attributes and no `describe`."""
    describes = bool(accelerators) and type(reader).describe is not VendorReader.describe
    if not (describes or profile.attributes):
        return {}
    part = f"{profile.name}'s list of cards"
    unnamed = (
        [part] if reads.only is not None and all(name not in reads.only for name in accelerators) else []
    )
    surveys = reads.slow.gather({part: partial(reader.survey, host)}, skip=unnamed) if describes else {}
    silence = reads.slow.silences.get(part)

    def describe(name: str) -> Description:
        entry, found = host.inside(bound[name].path), Description()
        if describes and name in accelerators:
            if silence or not surveys:  # a stale survey with fresh card data would be inconsistent
                raise NoAnswerError((silence and silence.file) or part, silence.failure if silence else None)
            found = reader.describe(entry, bound[name].address, surveys[part])
        return replace(found, attributes={**read_attributes(entry, profile.attributes), **found.attributes})

    unread = {name: Description(pending="its attributes have not been read") for name in bound}
    found = reads.gather(
        "attributes",
        {name: partial(describe, name) for name in bound},
        versions={name: function.binding for name, function in bound.items()},
    )
    return _without_shared_uuids(unread | found)


def _without_shared_uuids(descriptions: Mapping[str, Description]) -> dict[str, Description]:
    """Blanks UUIDs that several cards share, as happens when serial numbers were never programmed."""
    counts = Counter(each.attributes.get("uuid") for each in descriptions.values())
    return {
        name: replace(each, attributes={**each.attributes, "uuid": ""})
        if (uuid := each.attributes.get("uuid")) and counts[uuid] > 1
        else each
        for name, each in descriptions.items()
    }


def completed(identity: Identity, description: Description) -> Identity:
    given = description.attributes
    return replace(
        identity,
        minor=next(iter(minors_in(given.get("minor"))), identity.minor),
        uuid=identity.uuid or (given["uuid"] if re.fullmatch(DEVICE_ID, given.get("uuid", "")) else None),
        product=identity.product or given.get("product") or None,
        firmware=identity.firmware or given.get("firmware") or None,
    )


def read_attributes(function: HostRoot, wanted: Mapping[str, Attribute]) -> dict[str, str]:
    """The attributes' values, without those that cannot be read. An empty file gives an empty value."""
    values = {name: _read(function, attribute) for name, attribute in wanted.items()}
    return {name: value for name, value in values.items() if value is not None}


def _read(function: HostRoot, attribute: Attribute) -> str | None:
    pattern = attribute.file or attribute.entry
    paths = function.glob(pattern) if pattern else []
    if not paths:
        return None
    text = function.text(paths[0]) if attribute.file else os.path.basename(paths[0])
    if text is None:
        return None
    text = text[:_MAX_CHARACTERS]
    return " ".join(re.findall(attribute.pattern, text) if attribute.pattern else text.split())


def minors_in(text: str | None) -> tuple[int, ...]:
    """Parses the `minor` attribute, one number per chip. Empty if any word is not a number."""
    words = (text or "").split()
    sound = len(words) <= _MAX_CHIPS and all(re.fullmatch("[0-9]{1,7}", word) for word in words)
    return tuple(dict.fromkeys(map(int, words))) if sound else ()
