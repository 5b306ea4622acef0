// Ascend's driver is many modules. Each lists the cards' ids, and only drv_pcie_host binds.
#include "standin.h"

#define VENDOR 0x19e5
#define DEVICE 0xd802

static const struct pci_device_id ids[] = { { PCI_DEVICE(VENDOR, DEVICE) }, {} };
MODULE_DEVICE_TABLE(pci, ids);

// Has `client` called for each chip that is there or comes, and for each that goes. NULL: the client leaves.
void devdrv_register_client(void (*client)(int chip, bool present));
