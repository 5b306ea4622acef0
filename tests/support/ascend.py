"""Hosts with Huawei's Ascend NPUs, and the stand-in for their library."""

import json
from typing import NamedTuple

from agent.snapshot.sample import RELEASE
from tests.support.captures import capture
from tests.support.sampling import build_library

MODULES = ("drv_vascend", "drv_devmm_host", "drv_pcie_hdc_host", "drv_pcie_host", "ts_agent")
FILES = ("dev_id", "davinci_dev_num", "davinci_dev_id", "devdrv_sysfs_bdf_to_devid")
DRIVER = "/usr/local/Ascend/driver"


class Chip(NamedTuple):
    address: str
    number: int
    card: int
    chip: int = 0
    device_id: str = "d802"
    subsystem: str = "3000"
    name: str = "910B2"
    memory: int = 65536
    numa_node: int = 0


def duo(address, first, card):
    """An Atlas 300I Duo: two chips on one function, with unequal memory."""
    return [Chip(address, first + n, card, n, "d500", "0110", "310P3", 44280 - 587 * n) for n in (0, 1)]


def captured_chips():
    """The chips of a captured host with eight 910B2 NPUs."""
    listed = json.loads(capture("more/ascend-8x910b2-devices.json").read_text())
    return [
        Chip(more["bdf"], more["physical_id"], more["card_id"], numa_node=int(more["numa"]))._replace(
            name=each["name"], memory=each["memory"]
        )
        for each in listed
        for more in [each["appendix"]]
    ]


def add_npus(host, chips, *, ready=True, files=FILES):
    """`files` names the sysfs files to create, which differ between driver releases."""
    host.install(*MODULES)
    ids = sorted({chip.device_id.upper() for chip in chips})
    aliases = (f"alias pci:v000019E5d0000{each}sv*sd*bc*sc*i* {name}" for each in ids for name in MODULES)
    host.write(f"/lib/modules/{RELEASE}/modules.alias", "\n".join(aliases))
    install_files(host)
    table = "\n".join(f"{chip.address[5:]} ---> {chip.number}" for chip in chips)
    for address in {chip.address for chip in chips}:
        first, *others = (chip for chip in chips if chip.address == address)
        contents = dict(zip(FILES, (first.number, 1 + len(others), 0, table), strict=True))
        host.function(
            address,
            f"19e5:{first.device_id}",
            "120000",
            driver="devdrv_device_driver" if ready else None,
            subsystem_device=f"0x{first.subsystem}",
            numa_node=first.numa_node,
            **{name: contents[name] for name in files if ready},
        )
    if ready:
        host.load(*MODULES)
        for name in ("davinci_manager", "devmm_svm", "hisi_hdc", *(f"davinci{c.number}" for c in chips)):
            host.write(f"/dev/{name}")


def install_files(host):
    host.write("/etc/ascend_install.info", "UserName=HwHiAiUser\nDriver_Install_Path_Param=/usr/local/Ascend")
    host.write(f"{DRIVER}/version.info", "Version=25.5.1\nascendhal_version=7.35.23")
    for path in ("lib64/driver/libascend_hal.so", "lib64/common/libc_sec.so", "include/dsmi.h"):
        host.write(f"{DRIVER}/{path}", "content")
    host.write("/usr/local/dcmi/dcmi_interface_api.h", "content")
    host.write("/usr/local/sbin/npu-smi", "content")
    host.link("/usr/local/bin/npu-smi", "/usr/local/sbin/npu-smi")


def build_dcmi(directory, *defines):
    return build_library(directory, "dcmi.c", "libdcmi.so", f'-DCHIPS="{directory}/chips"', *defines)


def list_chips(library, chips):
    """Writes the chips that the stand-in reads at startup. Logic ids are indices, not device node numbers."""
    lines = (
        f"{c.card} {c.chip} {logic} {c.number} {c.address} {c.device_id} {c.subsystem} {c.name} {c.memory}\n"
        for logic, c in enumerate(chips)
    )
    with open(library.path.removesuffix("libdcmi.so") + "chips", "w") as file:
        file.writelines(lines)
