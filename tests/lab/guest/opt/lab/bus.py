"""The guest's cards.

Run as a program, it puts them on the virtual bus. `bus.py ADDRESS FIELD=NUMBER...` changes one instead.
`bus.py plug ADDRESS...` adds spare cards to the running guest, and `bus.py pull ADDRESS...` takes them out.
"""

import mmap
import struct
import sys
from dataclasses import dataclass, replace
from pathlib import Path

ENDPOINT, ROOT_PORT, UPSTREAM_PORT, DOWNSTREAM_PORT = 0, 4, 5, 6
NUMA_NODES = {1: 0, 2: 1, 3: -1}  # of each PCI domain, which is one root complex
NO_IDS = "ffff:ffff"  # what an empty slot answers, and a virtual function too
FIRST_VF, VF_DEVICE_ID = 2, 0x101E


@dataclass(frozen=True)
class Function:
    address: str
    ids: str
    class_code: int
    port: int = ENDPOINT
    buses: tuple = ()  # a bridge's secondary and subordinate bus numbers
    vpd: bytes = b""
    redirect: bool = False  # ACS
    generation: int = 5  # as trained
    best_generation: int = 5
    lanes: int = 16
    memory: int = 0  # the physical address of its BARs
    subsystem: int = 0
    total_vfs: int = 0

    def config(self):
        space = bytearray(4096)
        vendor, device = (int(part, 16) for part in self.ids.split(":"))
        struct.pack_into("<HHHHI", space, 0, vendor, device, 0x0006, 0x0010, self.class_code << 8)
        space[0x0E] = 0x80 | bool(self.buses)
        if self.buses:
            space[0x18:0x1B] = int(self.address[5:7], 16), *self.buses
            space[0x1C] = space[0x20] = space[0x24] = 0xF0  # base above limit disables a window
        if self.subsystem:
            struct.pack_into("<HH", space, 0x2C, vendor, self.subsystem)
        space[0x34] = 0x40
        struct.pack_into("<BBH", space, 0x40, 0x10, 0xE0 if self.vpd else 0, 2 | self.port << 4)
        struct.pack_into(
            "<IHH", space, 0x4C, self.best_generation | 16 << 4, 0, self.generation | self.lanes << 4
        )
        struct.pack_into("<I", space, 0x6C, (1 << self.best_generation + 1) - 2)
        space[0xE0] = 0x03
        if self.port in (ROOT_PORT, DOWNSTREAM_PORT):
            struct.pack_into("<IHH", space, 0x100, 0x0001000D, 0x001F, 0x001D if self.redirect else 0)
        if self.total_vfs:  # SR-IOV: the counts, where the functions are, their id and their page sizes
            total = self.total_vfs
            struct.pack_into(
                "<I8xHH4xHH2xHI", space, 0x100, 0x00010010, total, total, FIRST_VF, 1, VF_DEVICE_ID, 1
            )
        return bytes(space)

    def virtual_functions(self):
        """A bus scan skips these, since they have no ids. Writing `sriov_numvfs` adds them."""
        for number in range(FIRST_VF, FIRST_VF + self.total_vfs):
            yield Function(f"{self.address[:-1]}{number}", NO_IDS, self.class_code)

    def record(self):
        domain, bus, slot, function = (int(part, 16) for part in self.address.replace(".", ":").split(":"))
        # A name, the read-only fields and the end tag.
        vpd = b"\x82\x03\x00lab\x90" + struct.pack("<H", len(self.vpd)) + self.vpd + b"\x78"
        return (
            struct.pack("<HBBbB250sI", domain, bus, slot << 3 | function, 0, 0, vpd, self.memory)
            + self.config()
        )


def switch_with_cards(domain):
    cards = ("10de:2330", 0x030200), ("15b3:1021", 0x020700), ("cabc:0590", 0x120000), ("1d94:6210", 0x0B4000)
    yield Function(f"{domain}:00:01.0", "1022:1483", 0x060400, ROOT_PORT, (1, 6))
    yield Function(f"{domain}:01:00.0", "1000:c030", 0x060400, UPSTREAM_PORT, (2, 6))
    for bus, (ids, class_code) in enumerate(cards, 3):
        yield Function(f"{domain}:02:0{bus - 3}.0", "1000:c030", 0x060400, DOWNSTREAM_PORT, (bus, bus))
        yield Function(f"{domain}:0{bus}:00.0", ids, class_code, total_vfs=4 if ids == "15b3:1021" else 0)


FUNCTIONS = {
    function.address: function
    for function in (
        *switch_with_cards("0001"),
        *switch_with_cards("0002"),
        *(Function(f"0003:00:0{slot}.0", "1f36:7030", 0x120000) for slot in (5, 6, 7)),
        Function("0003:00:08.0", "1d94:1480", 0x060000),  # a Hygon CPU's root complex
        Function("0003:00:09.0", "15b3:1021", 0x020700, vpd=b"VA\x0bSMDL=SW_MNG"),
        Function("0003:00:09.1", "15b3:1021", 0x020700),
    )
}

SPARES = {
    function.address: function
    for function in (
        Function("0003:10:00.0", "1002:74a1", 0x120000, subsystem=0x74A1),  # an MI300X
        Function("0003:11:00.0", "19e5:d802", 0x120000, subsystem=0x3000),  # two Ascend 910B
        Function("0003:12:00.0", "19e5:d802", 0x120000, subsystem=0x3000),
        Function("0003:13:00.0", "1dd8:1002", 0x020000, subsystem=0x5201),  # a Pensando Pollara
    )
}

# For NVIDIA's own driver, in a guest whose command line reserves this memory.
A100 = Function("0001:00:01.0", "10de:20b0", 0x030200, memory=0x60000000, subsystem=0x134F)  # SXM4, 40 GB
BESIDE_A100 = Function("0001:00:02.0", "15b3:1021", 0x020700)
GA100_REGISTERS = {0x0: 0x170000A1, 0xA00: 0x170A1000}  # the chip's ids; other registers are zero


def identify(card):
    with open(f"/sys/bus/pci/devices/{card.address}/resource0", "r+b") as bar:
        registers = mmap.mmap(bar.fileno(), mmap.PAGESIZE)
        for offset, value in GA100_REGISTERS.items():
            struct.pack_into("<I", registers, offset, value)


def write(*records):
    with open("/proc/labbus", "wb", buffering=0) as bus:
        for record in records:
            bus.write(record)


def boot():
    real = "memmap=" in Path("/proc/cmdline").read_text()
    for function in (A100, BESIDE_A100) if real else FUNCTIONS.values():
        write(*(each.record() for each in (function, *function.virtual_functions())))
    write(*(struct.pack("<HBBbB4350x", domain, 0, 0, node, 1) for domain, node in NUMA_NODES.items()))
    if real:
        identify(A100)


def port_of(spare):
    """A spare card comes and goes with a root port, whose slot has the number of the card's bus."""
    bus = spare[5:7]
    return Function(f"0003:00:{bus}.0", "1022:1483", 0x060400, ROOT_PORT, (int(bus, 16),) * 2)


def plug(addresses):
    write(*(each.record() for address in addresses for each in (SPARES[address], port_of(address))))
    Path("/sys/class/pci_bus/0003:00/rescan").write_text("1")


def pull(addresses):
    for port in map(port_of, addresses):
        Path(f"/sys/bus/pci/devices/{port.address}/remove").write_text("1")
        write(replace(port, ids=NO_IDS).record())


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            boot()
        case ["plug", *addresses]:
            plug(addresses)
        case ["pull", *addresses]:
            pull(addresses)
        case [address, *fields]:
            changes = {name: int(value) for name, value in (each.split("=") for each in fields)}
            write(replace(FUNCTIONS[address], **changes).record())
