// Shadows the kernel's own module. It gives each card an interface, and tells mlx5_ib of it.
#include <linux/etherdevice.h>
#include "standin.h"

void *(*mlx5_added)(struct pci_dev *card);
EXPORT_SYMBOL(mlx5_added);
void (*mlx5_removed)(void *rdma);
EXPORT_SYMBOL(mlx5_removed);

static netdev_tx_t drop(struct sk_buff *packet, struct net_device *interface)
{
	dev_kfree_skb(packet);
	return NETDEV_TX_OK;
}

static const struct net_device_ops interface_ops = { .ndo_start_xmit = drop, .ndo_set_mac_address = eth_mac_addr };

static int probe(struct pci_dev *card, const struct pci_device_id *id)
{
	struct net_device *interface = devm_alloc_etherdev(&card->dev, 0);

	snprintf(interface->name, IFNAMSIZ, "ib%df%d", pci_domain_nr(card->bus), PCI_FUNC(card->devfn));
	interface->netdev_ops = &interface_ops;
	eth_hw_addr_random(interface);
	SET_NETDEV_DEV(interface, &card->dev);
	if (mlx5_added)
		pci_set_drvdata(card, mlx5_added(card));
	return devm_register_netdev(&card->dev, interface);
}

static void remove(struct pci_dev *card)
{
	if (mlx5_removed)
		mlx5_removed(pci_get_drvdata(card));
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(0x15b3, 0x1021) }, {} };
MODULE_DEVICE_TABLE(pci, ids);
static struct pci_driver cards = { .name = "mlx5_core", .id_table = ids, .probe = probe, .remove = remove };
module_pci_driver(cards);
MODULE_VERSION("24.10-1.1.4");
