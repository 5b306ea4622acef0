#include "standin.h"

static int major; // 0: whichever the kernel hands out
module_param(major, int, 0444);

int nvidia_p2p_get_pages(void);

static int __init start(void)
{
	major = register_chrdev(major, "nvidia-uvm", &node_ops) ?: major;
	return nvidia_p2p_get_pages();
}

static void __exit stop(void)
{
	unregister_chrdev(major, "nvidia-uvm");
}

module_init(start);
module_exit(stop);
