// Registers a minimal device with the kernel's real RDMA core, which then creates its uverbs node.
// Unless built as INBOX, it also stands in for OFED's peer-memory API.
#include <linux/sched/signal.h>
#include "standin.h"
#include <rdma/ib_verbs.h>

static char *port_down = ""; // the address of a card whose port is down
module_param(port_down, charp, 0644);

extern void *(*mlx5_added)(struct pci_dev *card);
extern void (*mlx5_removed)(void *rdma);

struct nic { struct ib_device ib; };
struct session { struct ib_ucontext ib; };

static struct kobject *peers;

#ifndef INBOX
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
	immutable->core_cap_flags = RDMA_CORE_CAP_PROT_IB;
	return 0;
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
	.driver_id = RDMA_DRIVER_MLX5,
	.uverbs_abi_ver = 1,
	.query_device = query_device,
	.query_port = query_port,
	.query_gid = query_gid,
	.get_port_immutable = describe_port,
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
	WARN_ON(ib_register_device(&nic->ib, "mlx5_%d", NULL));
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

	peers = kobject_create_and_add("memory_peers", sysfs_get_dirent(kernel_kobj->sd, "mm")->priv);
	while ((card = pci_get_device(0x15b3, 0x1021, card)))
		if (card->driver)
			pci_set_drvdata(card, add(card));
	mlx5_added = add;
	mlx5_removed = drop;
	return 0;
}

static void __exit stop(void)
{
	struct pci_dev *card = NULL;

	mlx5_added = NULL;
	mlx5_removed = NULL;
	while ((card = pci_get_device(0x15b3, 0x1021, card)))
		if (card->driver)
			drop(pci_get_drvdata(card));
	kobject_put(peers);
}

module_init(start);
module_exit(stop);
