// drv_pcie_host numbers the chips, and says so in sysfs. It makes no device node.
#include "ascend.h"

static DEFINE_IDA(numbers);
static DEFINE_MUTEX(lock);
static struct pci_dev *chips[8];
static void (*tell)(int chip, bool present);

static void tell_all(bool present)
{
	for (int chip = 0; chip < ARRAY_SIZE(chips); chip++)
		if (tell && chips[chip])
			tell(chip, present);
}

void devdrv_register_client(void (*client)(int chip, bool present))
{
	guard(mutex)(&lock);
	tell_all(false);
	tell = client;
	tell_all(true);
}
EXPORT_SYMBOL(devdrv_register_client);

static void set_chip(int chip, struct pci_dev *card)
{
	guard(mutex)(&lock);
	chips[chip] = card;
	if (tell)
		tell(chip, card);
}

static ssize_t show_id(struct device *card, struct device_attribute *attribute, char *text)
{
	return sysfs_emit(text, "%d\n", NUMBER(to_pci_dev(card)));
}
static DEVICE_ATTR(dev_id, 0440, show_id, NULL);

static ssize_t show_count(struct device *card, struct device_attribute *attribute, char *text)
{
	return sysfs_emit(text, "1\n");
}
static DEVICE_ATTR(davinci_dev_num, 0440, show_count, NULL);

// Every function has the whole host's table, which leaves the PCI domain out.
static ssize_t show_table(struct device *card, struct device_attribute *attribute, char *text)
{
	int size = 0;

	guard(mutex)(&lock);
	for (int chip = 0; chip < ARRAY_SIZE(chips); chip++)
		if (chips[chip])
			size += sysfs_emit_at(text, size, "%s ---> %d\n", strchr(pci_name(chips[chip]), ':') + 1, chip);
	return size;
}
static DEVICE_ATTR(devdrv_sysfs_bdf_to_devid, 0440, show_table, NULL);

static struct attribute *card_attrs[] = {
	&dev_attr_dev_id.attr, &dev_attr_davinci_dev_num.attr, &dev_attr_devdrv_sysfs_bdf_to_devid.attr, NULL,
};
ATTRIBUTE_GROUPS(card);

static int probe(struct pci_dev *card, const struct pci_device_id *id)
{
	set_chip(number_card(&numbers, card), card);
	return 0;
}

static void remove(struct pci_dev *card)
{
	set_chip(NUMBER(card), NULL);
	release_number(&numbers, card);
}

static struct pci_driver cards = {
	.name = "devdrv_device_driver", .id_table = ids, .probe = probe, .remove = remove, .dev_groups = card_groups,
};
module_pci_driver(cards);
