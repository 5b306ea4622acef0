// A module of Ascend's driver that makes one of the nodes which all chips share.
#include "ascend.h"
#include "class_driver.h"

static int __init start(void)
{
	open_class(__stringify(NODE));
	add_node(NULL, 0, __stringify(NODE));
	return 0;
}

static void __exit stop(void)
{
	drop_node(0);
	close_class();
}

module_init(start);
module_exit(stop);
