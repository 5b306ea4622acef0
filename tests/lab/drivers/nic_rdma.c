// mlx5_ib or ionic_rdma. It registers a minimal device with the kernel's real RDMA core, which then creates
// its uverbs node. Unless built as INBOX, mlx5_ib also stands in for OFED's peer-memory API.
#include <linux/sched/signal.h>
#include "nic.h"
#include <rdma/ib_verbs.h>

static char *port_down = ""; // the address of a card whose port is down
module_param(port_down, charp, 0644);

struct nic { struct ib_device ib; };
struct session { struct ib_ucontext ib; };

static struct kobject *peers;

#if !defined(INBOX) && !defined(PENSANDO)
struct kobject *ib_register_peer_memory_client(const char *name);
struct kobject *ib_register_peer_memory_client(const char *name)
{
	return kobject_create_and_add(name, peers);
}
EXPORT_SYMBOL(ib_register_peer_memory_client);
#endif

static int query_device(struct ib_device *device, struct ib_device_attr *attr, struct ib_udata *udata)
{
	return 0;
}

static DEFINE_MUTEX(firmware);
static char resetting[16];

// Writing a card's address keeps its firmware busy, as a reset does, until the writer is killed.
static int reset(const char *address, const struct kernel_param *unused)
{
	mutex_lock(&firmware);
	strscpy(resetting, address, sizeof(resetting));
	while (!signal_pending(current))
		schedule_timeout_interruptible(HZ);
	resetting[0] = 0;
	mutex_unlock(&firmware);
	return 0;
}
module_param_call(reset, reset, NULL, NULL, 0200);

static int query_port(struct ib_device *device, u32 port, struct ib_port_attr *attr)
{
	bool up = !sysfs_streq(port_down, dev_name(device->dev.parent));

	if (sysfs_streq(resetting, dev_name(device->dev.parent))) {
		mutex_lock(&firmware); // no signal ends this wait
		mutex_unlock(&firmware);
	}
	attr->state = up ? IB_PORT_ACTIVE : IB_PORT_DOWN;
	attr->phys_state = up ? IB_PORT_PHYS_STATE_LINK_UP : IB_PORT_PHYS_STATE_POLLING;
	attr->active_width = IB_WIDTH_4X;
	attr->active_speed = IB_SPEED_NDR;
	attr->gid_tbl_len = 1;
	return 0;
}

static int query_gid(struct ib_device *device, u32 port, int index, union ib_gid *gid)
{
	memset(gid, 0, sizeof(*gid));
	return 0;
}

static int describe_port(struct ib_device *device, u32 port, struct ib_port_immutable *immutable)
{
	immutable->gid_tbl_len = 1;
	immutable->core_cap_flags = PROTOCOL;
	return 0;
}

static enum rdma_link_layer link_layer(struct ib_device *device, u32 port)
{
	return LINK_LAYER;
}

static int open_session(struct ib_ucontext *context, struct ib_udata *udata)
{
	return 0;
}

static void close_session(struct ib_ucontext *context)
{
}

static const struct ib_device_ops verbs = {
	.owner = THIS_MODULE,
	.driver_id = RDMA_DRIVER,
	.uverbs_abi_ver = 1,
	.query_device = query_device,
	.query_port = query_port,
	.query_gid = query_gid,
	.get_port_immutable = describe_port,
	.get_link_layer = link_layer,
	.alloc_ucontext = open_session,
	.dealloc_ucontext = close_session,
	INIT_RDMA_OBJ_SIZE(ib_ucontext, session, ib),
};

static void *add(struct pci_dev *card)
{
	struct nic *nic = ib_alloc_device(nic, ib);

	nic->ib.node_type = RDMA_NODE_IB_CA;
	nic->ib.phys_port_cnt = 1;
	nic->ib.num_comp_vectors = 1;
	nic->ib.dev.parent = &card->dev;
	ib_set_device_ops(&nic->ib, &verbs);
	WARN_ON(ib_register_device(&nic->ib, RDMA_DEVICE, NULL));
	return nic;
}

static void drop(void *rdma)
{
	struct nic *nic = rdma;

	ib_unregister_device(&nic->ib);
	ib_dealloc_device(&nic->ib);
}

static int __init start(void)
{
	struct pci_dev *card = NULL;

#ifndef PENSANDO
	peers = kobject_create_and_add("memory_peers", sysfs_get_dirent(kernel_kobj->sd, "mm")->priv);
#endif
	while ((card = pci_get_device(VENDOR, PCI_ANY_ID, card)))
		if (card->driver)
			pci_set_drvdata(card, add(card));
	card_added = add;
	card_removed = drop;
	return 0;
}

static void __exit stop(void)
{
	struct pci_dev *card = NULL;

	card_added = NULL;
	card_removed = NULL;
	while ((card = pci_get_device(VENDOR, PCI_ANY_ID, card)))
		if (card->driver)
			drop(pci_get_drvdata(card));
	kobject_put(peers);
}

module_init(start);
module_exit(stop);
