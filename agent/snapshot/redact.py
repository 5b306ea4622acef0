"""Replace what identifies a machine, without changing what any report concludes."""

from __future__ import annotations

import re
from collections.abc import Collection

from agent.snapshot.host_files import kernel_arguments
from probes.pcie import extended_capabilities
from probes.recording import Entry, Link

_SERIAL_NUMBER_CAPABILITY = 0x0003
_HEX = "[0-9a-fA-F]"
# MACs, GUIDs, and the names that udev makes of them.
_ADDRESS = re.compile(
    rf"(?<![\w:])(?:(?:{_HEX}{{2}}[:-]){{5,}}{_HEX}{{2}}|(?:{_HEX}{{4}}:){{3,}}{_HEX}{{4}})(?![\w:])"
    rf"|(?:(?<=enx)|(?<=ibx)|(?<=rocex)){_HEX}{{12,16}}"
)
_SERIAL = re.compile(r"(?im)(serial[ _]?(?:number)?\"?[ \t]*[:=][ \t]*\"?)[^\s\",]+")
_BUILDER = re.compile(r"\([^\s()@]+@[^\s()]+\)")
_KERNEL_POINTER = re.compile(r"0x[0-9a-f]{16}")


class Redactor:
    """Replaces identifiers. Equal values get equal stand-ins, so that cross-references still match."""

    def __init__(
        self, host_name: str | None, node_name: str | None = None, common_words: Collection[str] = ()
    ) -> None:
        """A host name among the lower-case `common_words`, such as ubuntu or a100, is not redacted."""
        given = [name.lower() for name in (host_name, node_name) if name]
        names = {*given, *(name.partition(".")[0] for name in given)} - {"", *common_words}
        spellings = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        self._host_name = re.compile(rf"(?i)(?<![a-z0-9])({spellings})(?![a-z0-9])" if names else "(?!)")
        self._numbers: dict[str, int] = {}

    def free_text(self, text: str) -> str:
        return self._host_name.sub("host", text)

    def entry(self, name: str, entry: Entry) -> tuple[str, Entry]:
        if isinstance(entry, Link):
            entry = Link(self._addresses(entry.target))
        elif entry and name.startswith("sys/") and name.endswith("/config"):
            entry = _without_serial_number(entry)
        elif entry and "/modules." not in name:
            entry = self._text(name, entry.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return self._addresses(name), entry

    def _text(self, name: str, text: str) -> str:
        text = _SERIAL.sub(lambda found: found[1] + "redacted", self._addresses(text))
        text = _BUILDER.sub("(user@host)", text)
        if name == "proc/modules":  # module addresses would reveal the kernel's memory layout
            return _KERNEL_POINTER.sub("0x" + "0" * 16, text)
        if name == "proc/cmdline":
            return kernel_arguments(text)
        return re.sub(r"(?m)(?<!\S)#.*", lambda comment: self.free_text(comment[0]), text)

    def _addresses(self, text: str) -> str:
        def stand_in(found: re.Match[str]) -> str:
            address = re.sub("[:-]", "", found[0].lower())
            if not address[-16:].strip("0"):  # such as the GID of a port that has no GUID
                return found[0]
            number = self._numbers.setdefault(address, len(self._numbers) + 1)
            digits = iter(f"{number:0{len(re.findall(_HEX, found[0]))}x}")
            return re.sub(_HEX, lambda _: next(digits), found[0])

        return _ADDRESS.sub(stand_in, text)


def _without_serial_number(config: bytes) -> bytes:
    space = bytearray(config)
    for capability, offset in extended_capabilities(config):
        if capability == _SERIAL_NUMBER_CAPABILITY:
            space[offset + 4 : offset + 12] = bytes(len(space[offset + 4 : offset + 12]))
    return bytes(space)
