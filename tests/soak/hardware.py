"""What a made-up host has, and the names that the manual gives it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vendor:
    name: str
    ids: tuple  # vendor, device and class, as sysfs has them
    driver: str
    modules: tuple
    resource: str
    node: str  # a card's own device node, given its number
    library: str | None = None

    def __str__(self):
        return self.name


NVIDIA = Vendor(
    "nvidia",
    ("0x10de", "0x2330", "0x030200"),
    "nvidia",
    ("nvidia", "nvidia_uvm"),
    "nvidia.com/gpu",
    "/dev/nvidia{}",
    library="nvml",
)
CAMBRICON = Vendor(
    "cambricon",
    ("0xcabc", "0x0590", "0x120000"),
    "cambricon-pci-drv",
    ("cambricon_drv",),
    "cambricon.com/mlu",
    "/dev/cambricon_dev{}",
    library="cndev",
)
HYGON = Vendor(
    "hygon", ("0x1d94", "0x6210", "0x0b4000"), "hycu", ("hycu",), "hygon.com/dcu", "/dev/dri/renderD13{}"
)
MELLANOX = Vendor(
    "mellanox",
    ("0x15b3", "0x1021", "0x020700"),
    "mlx5_core",
    ("mlx5_core", "mlx5_ib", "ib_uverbs", "ib_umad", "rdma_ucm"),
    "rdma/rdma_shared_device_a",
    "/dev/infiniband/uverbs{}",
)


@dataclass(frozen=True)
class Card:
    vendor: Vendor
    number: int
    domain: int
    bus: int

    def __str__(self):
        return f"{self.vendor} {self.address}"

    @property
    def address(self):
        return f"{self.domain:04x}:{self.bus:02x}:00.0"

    @property
    def node(self):
        return self.vendor.node.format(self.number)

    @property
    def id(self):
        """The device id that the kubelet should get. A GPU's is the UUID that the stand-in NVML gives it."""
        return f"GPU-1ab00000-0000-4000-8000-{self.bus:012x}" if self.vendor is NVIDIA else self.address


def draw_cards(random):
    """GPUs and NICs, and perhaps the cards of two more vendors."""
    return (
        *(Card(NVIDIA, n, 0, 0x10 + 2 * n) for n in range(random.choice((4, 8)))),
        *(Card(MELLANOX, n, 0, 0x40 + 2 * n) for n in range(random.choice((2, 4)))),
        *(Card(HYGON, n, 0, 0x70 + 2 * n) for n in range(random.choice((0, 2, 4)))),
        # Where the stand-in libcndev has its two cards.
        *(Card(CAMBRICON, n, 1 + n, 5) for n in range(random.choice((0, 2, 2)))),
    )


def vendors_of(cards):
    return list(dict.fromkeys(card.vendor for card in cards))
