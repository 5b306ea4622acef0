// One MI300X, in two partitions. The first has the function's own DRM nodes, and the second those of a platform
// device. As with the real driver, there are nodes for eight, and only the KFD topology says which are in use.
// It does not load beside hycu, which has the drm class and /dev/kfd too.
#include <linux/platform_device.h>
#include "standin.h"
#include "sysfs_text.h"

#define CPUS 2
#define PARTITIONS 2
#define MAX_PARTITIONS 8
#define UNIQUE_ID 0x1ab0a3d000000001ULL
#define MEMORY 206141652992ULL
#define PCIE 2
#define XGMI 11

static char *under_dri(const struct device *device, umode_t *mode)
{
	return kasprintf(GFP_KERNEL, "dri/%s", dev_name(device));
}

static const struct class drm_class = { .name = "drm", .devnode = under_dri }, kfd_class = { .name = "kfd" };
static struct device *kfd;
static struct kobject *nodes;
static int major;

static void drop_device(void *device)
{
	device_unregister(device);
}

static void drop_platform_device(void *device)
{
	platform_device_unregister(device);
}

static void add_drm_nodes(struct device *card, int partition)
{
	struct device *parent = card, *node;
	int primary = partition + 1, render = partition + 128;

	if (partition) {
		char *name = devm_kasprintf(card, GFP_KERNEL, "amdgpu_xcp_%d", partition - 1);
		struct platform_device *platform = platform_device_register_simple(name, PLATFORM_DEVID_NONE, NULL, 0);

		WARN_ON(devm_add_action(card, drop_platform_device, platform));
		parent = &platform->dev;
	}
	node = device_create(&drm_class, parent, MKDEV(major, primary), NULL, "card%d", primary);
	WARN_ON(devm_add_action(card, drop_device, node));
	node = device_create(&drm_class, parent, MKDEV(major, render), NULL, "renderD%d", render);
	WARN_ON(devm_add_action(card, drop_device, node));
}

static void add_link(struct device *card, struct kobject *links, int index, int type, int from, int to)
{
	add_text(card, add_directory(card, links, "%d", index), "properties",
		 "type %d\nnode_from %d\nnode_to %d\nweight %d\n", type, from, to, type == XGMI ? 13 : 20);
}

static void add_cpu_node(int number)
{
	struct kobject *node = add_directory(kfd, nodes, "%d", number);

	add_text(kfd, node, "gpu_id", "0\n");
	add_text(kfd, node, "properties",
		 "cpu_cores_count 1\nsimd_count 0\nsimd_per_cu 0\ngfx_target_version 0\nvendor_id 0\ndevice_id 0\n"
		 "location_id 0\ndomain 0\ndrm_render_minor 0\nhive_id 0\n");
}

static void add_gpu_node(struct pci_dev *function, int partition)
{
	struct device *card = &function->dev;
	struct kobject *node = add_directory(card, nodes, "%d", CPUS + partition);
	struct kobject *bank = add_directory(card, add_directory(card, node, "mem_banks"), "0");
	struct kobject *links = add_directory(card, node, "io_links");

	add_text(card, node, "gpu_id", "%d\n", 28851 + partition);
	add_text(card, bank, "properties", "heap_type 1\nsize_in_bytes %llu\nwidth 8192\n", MEMORY / PARTITIONS);
	add_link(card, links, 0, PCIE, CPUS + partition, 0);
	add_link(card, links, 1, XGMI, CPUS + partition, CPUS + !partition);
	add_text(card, node, "properties",
		 "cpu_cores_count 0\nsimd_count %d\nmem_banks_count 1\nio_links_count 2\nsimd_per_cu 4\n"
		 "gfx_target_version 90402\nvendor_id %d\ndevice_id %d\nlocation_id %d\ndomain %d\n"
		 "drm_render_minor %d\nhive_id 0\nunique_id %llu\nnum_xcc %d\n",
		 1216 / PARTITIONS, function->vendor, function->device, pci_dev_id(function) | partition,
		 pci_domain_nr(function->bus), 128 + partition, UNIQUE_ID, 8 / PARTITIONS);
}

static void add_readings(struct device *card)
{
	struct kobject *hwmon = add_directory(card, add_directory(card, &card->kobj, "hwmon"), "hwmon0");
	struct kobject *ras = add_directory(card, &card->kobj, "ras");

	add_text(card, &card->kobj, "gpu_busy_percent", "25\n");
	add_text(card, &card->kobj, "mem_info_vram_total", "%llu\n", MEMORY);
	add_text(card, &card->kobj, "mem_info_vram_used", "297766912\n");
	add_text(card, hwmon, "name", "amdgpu\n");
	add_text(card, hwmon, "temp2_label", "junction\n");
	add_text(card, hwmon, "temp2_input", "41000\n");
	add_text(card, hwmon, "power1_input", "139000000\n");
	add_text(card, ras, "aca_umc", "ue: 0\nce: 0\nde: 0\n");
	add_text(card, ras, "gpu_vram_bad_pages", "%s", "");
}

static int probe(struct pci_dev *function, const struct pci_device_id *id)
{
	struct device *card = &function->dev;

	add_text(card, &card->kobj, "unique_id", "%016llx\n", UNIQUE_ID);
	add_text(card, &card->kobj, "product_name", "AMD Instinct MI300X OAM\n");
	add_text(card, &card->kobj, "vbios_version", "113-M3000100-102\n");
	add_text(card, &card->kobj, "available_compute_partition", "SPX, DPX, QPX, CPX\n");
	add_text(card, &card->kobj, "current_compute_partition", "DPX\n");
	add_text(card, &card->kobj, "available_memory_partition", "NPS1, NPS4\n");
	add_text(card, &card->kobj, "current_memory_partition", "NPS1\n");
	add_readings(card);
	for (int partition = 0; partition < MAX_PARTITIONS; partition++)
		add_drm_nodes(card, partition);
	for (int partition = 0; partition < PARTITIONS; partition++)
		add_gpu_node(function, partition);
	return 0;
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(0x1002, 0x74a1) }, {} };
MODULE_DEVICE_TABLE(pci, ids);
static struct pci_driver driver = { .name = "amdgpu", .id_table = ids, .probe = probe };

static int __init start(void)
{
	int error = class_register(&drm_class);

	if (error)
		return error;
	WARN_ON(class_register(&kfd_class));
	major = register_chrdev(0, KBUILD_MODNAME, &node_ops);
	kfd = device_create(&kfd_class, NULL, MKDEV(major, 0), NULL, "kfd");
	nodes = add_directory(kfd, add_directory(kfd, &kfd->kobj, "topology"), "nodes");
	for (int cpu = 0; cpu < CPUS; cpu++)
		add_cpu_node(cpu);
	return pci_register_driver(&driver);
}

static void __exit stop(void)
{
	pci_unregister_driver(&driver);
	device_unregister(kfd);
	unregister_chrdev(major, KBUILD_MODNAME);
	class_unregister(&kfd_class);
	class_unregister(&drm_class);
}

module_init(start);
module_exit(stop);
MODULE_VERSION("6.12.12");
