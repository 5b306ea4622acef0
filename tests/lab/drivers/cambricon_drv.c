#include "class_driver.h"

#define CONTROL 255

static struct proc_dir_entry *mlus;

int cn_p2p_get_pages(void);
int cn_p2p_get_pages(void)
{
	return 0;
}
EXPORT_SYMBOL(cn_p2p_get_pages);

static int show_card(struct seq_file *file, void *unused)
{
	int number = NUMBER((struct pci_dev *)file->private);

	seq_printf(file, "Device name: MLU590-M9\nDevice inode path: /dev/cambricon_dev%d\n", number);
	seq_printf(file, "Device Major: %d\nDevice Minor: %d\nDriver Version: v6.5.52\n", major, number);
	return 0;
}

static int probe(struct pci_dev *card, const struct pci_device_id *id)
{
	int number = number_card(&numbers, card);

	add_node(NULL, number, "cambricon_dev%d", number);
	add_node(NULL, 128 + number, "cambricon_ipcm%d", number);
	proc_create_single_data("information", 0444, proc_mkdir(pci_name(card), mlus), show_card, card);
	return 0;
}

static void remove(struct pci_dev *card)
{
	remove_proc_subtree(pci_name(card), mlus);
	drop_node(NUMBER(card));
	drop_node(128 + NUMBER(card));
	release_number(&numbers, card);
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(0xcabc, 0x0590) }, {} };
MODULE_DEVICE_TABLE(pci, ids);
static struct pci_driver driver = {
	.name = "cambricon-pci-drv_s1m1", .id_table = ids, .probe = probe, .remove = remove,
};

static int __init start(void)
{
	open_class("cambricon");
	add_node(NULL, CONTROL, "cambricon_ctl");
	mlus = proc_mkdir("mlus", proc_mkdir("driver/cambricon", NULL));
	return pci_register_driver(&driver);
}

static void __exit stop(void)
{
	pci_unregister_driver(&driver);
	remove_proc_subtree("driver/cambricon", NULL);
	drop_node(CONTROL);
	close_class();
}

module_init(start);
module_exit(stop);
MODULE_VERSION("6.5.52");
