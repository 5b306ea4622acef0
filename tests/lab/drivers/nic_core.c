// mlx5_core or ionic. It gives each function an interface, and tells the RDMA module of it.
#include <linux/etherdevice.h>
#include "nic.h"

void *(*card_added)(struct pci_dev *card);
EXPORT_SYMBOL(card_added);
void (*card_removed)(void *rdma);
EXPORT_SYMBOL(card_removed);

static netdev_tx_t drop(struct sk_buff *packet, struct net_device *interface)
{
	dev_kfree_skb(packet);
	return NETDEV_TX_OK;
}

static const struct net_device_ops interface_ops = { .ndo_start_xmit = drop, .ndo_set_mac_address = eth_mac_addr };

static int probe(struct pci_dev *card, const struct pci_device_id *id)
{
	struct net_device *interface = devm_alloc_etherdev(&card->dev, 0);

	snprintf(interface->name, IFNAMSIZ, INTERFACE, pci_domain_nr(card->bus), PCI_FUNC(card->devfn));
	interface->netdev_ops = &interface_ops;
	eth_hw_addr_random(interface);
	SET_NETDEV_DEV(interface, &card->dev);
	if (card_added)
		pci_set_drvdata(card, card_added(card));
	return devm_register_netdev(&card->dev, interface);
}

static void remove(struct pci_dev *card)
{
	pci_disable_sriov(card);
	if (card_removed)
		card_removed(pci_get_drvdata(card));
}

static const struct pci_device_id ids[] = {
	{ PCI_DEVICE(VENDOR, PHYSICAL_FUNCTION) },
	{ PCI_DEVICE(VENDOR, VIRTUAL_FUNCTION) },
	{},
};
MODULE_DEVICE_TABLE(pci, ids);
static struct pci_driver cards = {
	.name = KBUILD_MODNAME, .id_table = ids, .probe = probe, .remove = remove,
	.sriov_configure = pci_sriov_configure_simple,
};
module_pci_driver(cards);
MODULE_VERSION(VERSION);
