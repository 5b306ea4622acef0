// MOFFETT's names are not public, so this module has an invented one and its nodes get random ones.
#include "class_driver.h"
#include <linux/random.h>

static int probe(struct pci_dev *card, const struct pci_device_id *id)
{
	add_node(&card->dev, number_card(&numbers, card), "x%08x", get_random_u32());
	return 0;
}

static void remove(struct pci_dev *card)
{
	drop_node(NUMBER(card));
	release_number(&numbers, card);
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(0x1f36, 0x7030) }, {} };
MODULE_DEVICE_TABLE(pci, ids);
static struct pci_driver driver = { .name = "unnamed-pci", .id_table = ids, .probe = probe, .remove = remove };

static int __init start(void)
{
	open_class("unnamed");
	return pci_register_driver(&driver);
}

static void __exit stop(void)
{
	pci_unregister_driver(&driver);
	close_class();
}

module_init(start);
module_exit(stop);
