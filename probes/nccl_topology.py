"""An NCCL topology file, in which a cloud states the switches that its VMs cannot see."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from probes.document import DocumentError
from probes.pci import PciAddress
from probes.text_files import check_size, read_bounded

MAX_BYTES = 1 << 20
MAX_DEPTH = 32


class StatedPlace(Struct, frozen=True):
    numa_node: int
    switches: tuple[str, ...]  # from the CPU down


def format_topology(
    places: Mapping[PciAddress, StatedPlace], attributes: Mapping[PciAddress, Mapping[str, str]]
) -> str:
    """The places as NCCL topology XML. NCCL reads from sysfs whatever an element leaves out.

    In `places`, a switch must come before what is below it.
    """
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    system = Element("system", version="1")
    elements: dict[StatedPlace, Element] = {}
    for address, place in places.items():
        if place not in elements:
            elements[place] = SubElement(system, "cpu", numaid=str(place.numa_node))
        below = StatedPlace(place.numa_node, (*place.switches, str(address)))
        elements[below] = SubElement(
            elements[place], "pci", {"busid": str(address), **attributes.get(address, {})}
        )
    indent(system)
    # NCCL's parser takes a space before the slash for the start of another attribute.
    return tostring(system, encoding="unicode").replace(" />", "/>") + "\n"


def read_topology_file(path: Path) -> dict[PciAddress, StatedPlace]:
    return parse_topology(str(path), read_bounded(path, MAX_BYTES))


def parse_topology(source: str, data: bytes) -> dict[PciAddress, StatedPlace]:
    from xml.parsers import expat  # imported late, as few hosts have such a file

    check_size(source, data, MAX_BYTES)
    parser = expat.ParserCreate()
    places: dict[PciAddress, StatedPlace] = {}
    enclosing: list[StatedPlace | None] = [None]

    def error(cause: str) -> DocumentError:
        return DocumentError(f"{source}:{parser.CurrentLineNumber}: {cause}")

    def start(tag: str, written: dict[str, str]) -> None:
        attributes = {name.lower(): value.strip() for name, value in written.items()}
        place = enclosing[-1]
        if len(enclosing) > MAX_DEPTH:
            raise error(f"nested deeper than the limit of {MAX_DEPTH}")
        if tag.lower() == "cpu":
            try:
                place = StatedPlace(int(attributes.get("numaid", "")), ())
            except ValueError:
                raise error("<cpu> needs a whole number as its numaid") from None
        elif tag.lower() == "pci":
            address = PciAddress.parse(attributes.get("busid", ""))
            if address is None or place is None:
                raise error("<pci> must be inside a <cpu>, and have a PCI address as its busid")
            if places.setdefault(address, place) != place:
                raise error(f"{address} is in two places")
            place = StatedPlace(place.numa_node, (*place.switches, str(address)))
        enclosing.append(place)

    def refuse_doctype(*_: object) -> None:
        raise error("a DOCTYPE is not allowed")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: enclosing.pop()
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(data, True)
    except expat.ExpatError as failure:
        raise DocumentError(
            f"{source}:{failure.lineno}: not valid XML: {expat.ErrorString(failure.code)}"
        ) from None
    except (LookupError, ValueError) as failure:  # an encoding that expat does not know
        raise DocumentError(f"{source}:1: {failure}") from None
    if not places:
        raise DocumentError(f"{source}: no <pci> element; is it an NCCL topology file?")
    return places
