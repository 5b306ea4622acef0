// A PCI bus whose configuration space is held in memory: QEMU cannot fake vendor ids.
// User space writes one record for each function to /proc/labbus, then one that asks for a scan.
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>

#define VPD_CAPABILITY 0xe0
#define ACS_CAPABILITY 0x100
#define SRIOV_CAPABILITY 0x100 // an endpoint's, where a port has ACS
#define BAR_SIZE SZ_16M

struct record {
	u16 domain;
	u8 bus, devfn;
	s8 numa_node;
	u8 scan;
	u8 vpd[250];
	u32 memory; // where the reserved RAM is that stands for its BARs; 0: it has none
	u8 config[4096];
};

static struct record functions[128];
static int count;

static struct record *find(int domain, int bus, int devfn)
{
	for (int i = 0; i < count; i++)
		if (functions[i].domain == domain && functions[i].bus == bus && functions[i].devfn == devfn)
			return &functions[i];
	return NULL;
}

static int config_read(struct pci_bus *bus, unsigned int devfn, int where, int size, u32 *value)
{
	struct record *function = find(pci_domain_nr(bus), bus->number, devfn);

	*value = function ? 0 : ~0;
	if (!function)
		return PCIBIOS_DEVICE_NOT_FOUND;
	memcpy(value, function->config + where, size);
	return PCIBIOS_SUCCESSFUL;
}

// Read-only, except the window onto vital product data, the controls of ACS and SR-IOV,
// and the command register beside BARs.
static int config_write(struct pci_bus *bus, unsigned int devfn, int where, int size, u32 value)
{
	struct record *function = find(pci_domain_nr(bus), bus->number, devfn);
	u16 done = value | PCI_VPD_ADDR_F;

	if (function && function->memory && where == PCI_COMMAND)
		memcpy(function->config + where, &value, sizeof(u16));
	if (function && function->config[ACS_CAPABILITY] && where == ACS_CAPABILITY + PCI_ACS_CTRL)
		memcpy(function->config + where, &value, sizeof(u16));
	if (function && function->config[SRIOV_CAPABILITY] == PCI_EXT_CAP_ID_SRIOV &&
	    (where == SRIOV_CAPABILITY + PCI_SRIOV_CTRL || where == SRIOV_CAPABILITY + PCI_SRIOV_NUM_VF))
		memcpy(function->config + where, &value, sizeof(u16));
	if (function && where == VPD_CAPABILITY + PCI_VPD_ADDR) {
		memset(function->config + VPD_CAPABILITY + PCI_VPD_DATA, 0, 4);
		if (value + 4 <= sizeof(function->vpd))
			memcpy(function->config + VPD_CAPABILITY + PCI_VPD_DATA, function->vpd + value, 4);
		memcpy(function->config + where, &done, sizeof(done));
	}
	return PCIBIOS_SUCCESSFUL;
}

static struct pci_ops bus_ops = { .read = config_read, .write = config_write };

// What firmware would have assigned, and NVIDIA's driver checks before it binds.
static void equip(struct pci_dev *card, resource_size_t memory)
{
	static const int bars[] = { 0, 1, 3 };

	card->irq = 11;
	for (int i = 0; i < ARRAY_SIZE(bars); i++) {
		card->resource[bars[i]] = DEFINE_RES_MEM_NAMED(memory + i * BAR_SIZE, BAR_SIZE, pci_name(card));
		WARN_ON(insert_resource(&iomem_resource, &card->resource[bars[i]]));
	}
}

static void scan(const struct record *root)
{
	struct pci_sysdata *sysdata = kzalloc(sizeof(*sysdata), GFP_KERNEL | __GFP_NOFAIL);
	struct pci_bus *bus;
	struct pci_dev *card;

	sysdata->domain = root->domain;
	sysdata->node = root->numa_node;
	pci_lock_rescan_remove();
	bus = pci_scan_bus(0, &bus_ops, sysdata);
	if (bus) {
		list_for_each_entry(card, &bus->devices, bus_list) {
			u32 memory = find(root->domain, bus->number, card->devfn)->memory;

			if (memory)
				equip(card, memory);
		}
		pci_bus_add_devices(bus);
	}
	pci_unlock_rescan_remove();
}

static ssize_t accept_record(struct file *file, const char __user *data, size_t size, loff_t *offset)
{
	static struct record record;
	struct record *known;

	if (size != sizeof(record) || count == ARRAY_SIZE(functions) || copy_from_user(&record, data, size))
		return -EINVAL;
	known = find(record.domain, record.bus, record.devfn);
	if (record.scan)
		scan(&record);
	else
		*(known ?: &functions[count++]) = record;
	return size;
}

static const struct proc_ops file_ops = { .proc_write = accept_record };

static int __init start(void)
{
	return proc_create("labbus", 0200, NULL, &file_ops) ? 0 : -ENOMEM;
}

module_init(start);
MODULE_LICENSE("GPL");
