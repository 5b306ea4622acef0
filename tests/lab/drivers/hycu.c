// The guest has no DRM core, so this owns the class of that name.
#include "class_driver.h"
#include <linux/miscdevice.h>

static struct miscdevice kfd = { .minor = MISC_DYNAMIC_MINOR, .name = "kfd", .fops = &node_ops };

static char *under_dri(const struct device *device, umode_t *mode)
{
	return kasprintf(GFP_KERNEL, "dri/%s", dev_name(device));
}

static ssize_t gpu_busy_percent_show(struct device *device, struct device_attribute *attribute, char *text)
{
	return sysfs_emit(text, "25\n");
}
static DEVICE_ATTR_RO(gpu_busy_percent);

static int probe(struct pci_dev *card, const struct pci_device_id *id)
{
	int number = number_card(&numbers, card);

	add_node(&card->dev, number + 1, "card%d", number + 1);
	add_node(&card->dev, number + 128, "renderD%d", number + 128);
	return device_create_file(&card->dev, &dev_attr_gpu_busy_percent);
}

static void remove(struct pci_dev *card)
{
	device_remove_file(&card->dev, &dev_attr_gpu_busy_percent);
	drop_node(NUMBER(card) + 1);
	drop_node(NUMBER(card) + 128);
	release_number(&numbers, card);
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(0x1d94, 0x6210) }, {} };
MODULE_DEVICE_TABLE(pci, ids);
static struct pci_driver driver = { .name = "hycu", .id_table = ids, .probe = probe, .remove = remove };

static int __init start(void)
{
	open_class("drm");
	class->devnode = under_dri;
	return misc_register(&kfd) ?: pci_register_driver(&driver);
}

static void __exit stop(void)
{
	pci_unregister_driver(&driver);
	misc_deregister(&kfd);
	close_class();
}

module_init(start);
module_exit(stop);
MODULE_VERSION("6.3.8");
