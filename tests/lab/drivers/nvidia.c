// Like the real driver, it registers a major and procfs files, creates no device node,
// and refuses to load if it gets no GPU.
#include "standin.h"

#ifndef VERSION
#define VERSION "570.133.20"
#endif

static bool open_source;
module_param(open_source, bool, 0444);
static int NVreg_EnableStreamMemOPs;
module_param(NVreg_EnableStreamMemOPs, int, 0444);

static DEFINE_IDA(numbers);
static struct proc_dir_entry *gpus;

int nvidia_p2p_get_pages(void);
int nvidia_p2p_get_pages(void)
{
	return 0;
}
EXPORT_SYMBOL(nvidia_p2p_get_pages);

static int show_version(struct seq_file *file, void *unused)
{
	seq_printf(file, "NVRM version: NVIDIA UNIX %s  " VERSION "  Tue Mar  5 22:23:56 UTC 2024\nGCC version: 14.2\n",
		   open_source ? "Open Kernel Module for x86_64" : "x86_64 Kernel Module");
	return 0;
}

static int show_card(struct seq_file *file, void *unused)
{
	struct pci_dev *card = file->private;

	seq_printf(file, "Model: \t\t NVIDIA H100 80GB HBM3\nGPU UUID: \t GPU-1ab00000-0000-4000-8000-000000%04x%02x\n",
		   pci_domain_nr(card->bus), card->bus->number);
	seq_printf(file, "Bus Location: \t %s\nDevice Minor: \t %d\nGPU Excluded:\t No\n", pci_name(card), NUMBER(card));
	return 0;
}

// MIG instances, which the stand-in NVML makes and removes by writing "+ GPU GI CI" or "- GPU GI CI" to lab-mig.
// CI is -1 for the GPU instance itself. As with the real driver, one whose node is open cannot be removed.
#define CAPABILITIES 512
static atomic_t opened[CAPABILITIES];
static int capability_major;
static struct proc_dir_entry *capabilities;

static int open_capability(struct inode *node, struct file *file)
{
	atomic_inc(&opened[iminor(node)]);
	return 0;
}

static int close_capability(struct inode *node, struct file *file)
{
	atomic_dec(&opened[iminor(node)]);
	return 0;
}

static const struct file_operations capability_ops = { .owner = THIS_MODULE, .open = open_capability, .release = close_capability };

static int show_access(struct seq_file *file, void *unused)
{
	seq_printf(file, "DeviceFileMinor: %ld\nDeviceFileMode: 292\nDeviceFileModify: 1\n", (long)file->private);
	return 0;
}

static ssize_t change_instances(struct file *file, const char __user *from, size_t size, loff_t *offset)
{
	char text[48] = "", sign;
	int gpu, gi, ci;
	long minor;

	if (size >= sizeof(text) || copy_from_user(text, from, size) || sscanf(text, "%c %d %d %d", &sign, &gpu, &gi, &ci) != 4)
		return -EINVAL;
	minor = 3 + gpu * 135 + gi * 9 + ci + 1;
	if (minor < 0 || minor >= CAPABILITIES)
		return -EINVAL;
	snprintf(text, sizeof(text), ci < 0 ? "gpu%d/mig/gi%d" : "gpu%d/mig/gi%d/ci%d", gpu, gi, ci);
	if (sign == '+')
		proc_create_single_data("access", 0444, proc_mkdir(text, capabilities), show_access, (void *)minor);
	else if (atomic_read(&opened[minor]))
		return -EBUSY;
	else
		remove_proc_subtree(text, capabilities);
	return size;
}

static const struct proc_ops instance_ops = { .proc_write = change_instances };

static int probe(struct pci_dev *card, const struct pci_device_id *id)
{
	char name[16];

	if (id->class >> 16 == PCI_BASE_CLASS_DISPLAY) {
		snprintf(name, sizeof(name), "gpu%d", number_card(&numbers, card));
		proc_mkdir("mig", proc_mkdir(name, capabilities));
		proc_create_single_data("information", 0444, proc_mkdir(pci_name(card), gpus), show_card, card);
	}
	return 0;
}

static void remove(struct pci_dev *card)
{
	char name[16];

	if (card->class >> 16 == PCI_BASE_CLASS_DISPLAY) {
		snprintf(name, sizeof(name), "gpu%d", NUMBER(card));
		remove_proc_subtree(name, capabilities);
		remove_proc_subtree(pci_name(card), gpus);
		release_number(&numbers, card);
	}
}

static const struct pci_device_id ids[] = {
	{ PCI_DEVICE(0x10de, PCI_ANY_ID), .class = 0x030200, .class_mask = ~0 },
	{ PCI_DEVICE(0x10de, PCI_ANY_ID), .class = 0x068000, .class_mask = ~0 },
	{},
};
MODULE_DEVICE_TABLE(pci, ids);
static struct pci_driver driver = { .name = "nvidia", .id_table = ids, .probe = probe, .remove = remove };

static void stop(void)
{
	pci_unregister_driver(&driver);
	unregister_chrdev(195, "nvidia");
	__unregister_chrdev(capability_major, 0, CAPABILITIES, "nvidia-caps");
	remove_proc_subtree("driver/nvidia", NULL);
}

static int __init start(void)
{
	struct proc_dir_entry *top = proc_mkdir("driver/nvidia", NULL);

	gpus = proc_mkdir("gpus", top);
	proc_create_single("version", 0444, top, show_version);
	capabilities = proc_mkdir("capabilities", top);
	proc_create("lab-mig", 0200, top, &instance_ops);
	capability_major = __register_chrdev(0, 0, CAPABILITIES, "nvidia-caps", &capability_ops);
	register_chrdev(195, "nvidia", &node_ops);
	if (!pci_register_driver(&driver) && !ida_is_empty(&numbers))
		return 0;
	pr_err("NVRM: The NVIDIA probe routine was not called for any device.\n");
	stop();
	return -ENODEV;
}

module_init(start);
module_exit(stop);
MODULE_VERSION(VERSION);
