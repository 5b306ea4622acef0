"""Gaudi2 cards on a made-up host."""

MODULES = ("habanalabs", "habanalabs_compat", "habanalabs_cn", "habanalabs_en", "habanalabs_ib")
ADDRESSES = ("0000:19:00.0", "0000:1a:00.0", "0000:43:00.0")  # the cards that the stand-in for HLML lists
SLOTS = (2, 6, 0)


def add_gaudi(host, minor=0, *, ready=True, virtual=False, ids="1da3:1020", **attributes):
    """Returns the directory of the driver's files. A `virtual` accel device is not below the function."""
    address = ADDRESSES[minor]
    host.install(*MODULES)
    driver = "habanalabs" if ready else None
    path = host.function(address, ids, "120000", driver=driver, revision="0x01", **attributes)
    if not ready:
        return path
    host.load(*MODULES)
    host.write("/sys/module/habanalabs/version", "1.21.0-ca59b5a")
    accel = f"{'/sys/devices/virtual' if virtual else path}/accel/accel{minor}"
    host.write(f"{accel}/uevent")
    host.link(f"/sys/class/accel/accel{minor}", accel)
    if not virtual:
        host.link(f"{accel}/device", path)
    files = f"{accel}/device" if virtual else path
    for name, text in {
        "pci_addr": address,
        "status": "Operational",
        "module_id": str(SLOTS[minor]),
        "device_type": "GAUDI2",
        "fw_os_ver": "Zephyr 2.7.2-hl-gaudi2-1.21.0-fw-59.2.1-sec-9 (Apr 10 2025 - 10:10:10)",
    }.items():
        host.write(f"{files}/{name}", text)
    host.write(f"{path}/infiniband/hlib_{minor}/ports/1/state", "4: ACTIVE")
    host.link(f"/sys/class/infiniband/hlib_{minor}", f"{path}/infiniband/hlib_{minor}")
    host.write(f"{path}/infiniband_verbs/uverbs{minor}/ibdev", f"hlib_{minor}")
    for node in (f"accel/accel{minor}", f"accel/accel_controlD{minor}", f"infiniband/uverbs{minor}"):
        host.write(f"/dev/{node}")
    return files
