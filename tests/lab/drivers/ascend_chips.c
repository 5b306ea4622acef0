// drv_devmng_host gives each chip its node, which sysfs does not tie to the PCI function.
#include "ascend.h"
#include "class_driver.h"

static void follow(int chip, bool present)
{
	if (present)
		add_node(NULL, chip, "davinci%d", chip);
	else
		drop_node(chip);
}

static int __init start(void)
{
	open_class("devdrv-class");
	devdrv_register_client(follow);
	return 0;
}

static void __exit stop(void)
{
	devdrv_register_client(NULL);
	close_class();
}

module_init(start);
module_exit(stop);
