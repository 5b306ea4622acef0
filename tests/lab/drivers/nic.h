// What tells the two vendors' NIC drivers apart. Each has a core module and an RDMA module.
#include "standin.h"

#ifdef PENSANDO
#define VENDOR 0x1dd8
#define PHYSICAL_FUNCTION 0x1002
#define VIRTUAL_FUNCTION 0x1003
#define INTERFACE "enP%df%d"
#define RDMA_DEVICE "ionic_%d"
#define RDMA_DRIVER RDMA_DRIVER_UNKNOWN // this kernel is older than ionic_rdma
#define PROTOCOL RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP
#define LINK_LAYER IB_LINK_LAYER_ETHERNET
#define VERSION "25.08.4.004"
#define card_added ionic_added
#define card_removed ionic_removed
#else
#define VENDOR 0x15b3
#define PHYSICAL_FUNCTION 0x1021
#define VIRTUAL_FUNCTION 0x101e
#define INTERFACE "ib%df%d"
#define RDMA_DEVICE "mlx5_%d"
#define RDMA_DRIVER RDMA_DRIVER_MLX5
#define PROTOCOL RDMA_CORE_CAP_PROT_IB
#define LINK_LAYER IB_LINK_LAYER_INFINIBAND
#define VERSION "24.10-1.1.4"
#define card_added mlx5_added
#define card_removed mlx5_removed
#endif

// The RDMA module sets these while it is loaded.
extern void *(*card_added)(struct pci_dev *card);
extern void (*card_removed)(void *rdma);
