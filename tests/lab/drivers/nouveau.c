#include "standin.h"

static int probe(struct pci_dev *card, const struct pci_device_id *id)
{
	return 0;
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(0x10de, 0x2330) }, {} };
MODULE_DEVICE_TABLE(pci, ids);
static struct pci_driver cards = { .name = "nouveau", .id_table = ids, .probe = probe };
module_pci_driver(cards);
