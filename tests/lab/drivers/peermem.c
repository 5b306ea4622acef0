// Either vendor's peer-memory module. Without CLIENT it is the stub that a build without the API gives.
#include "standin.h"

int GET_PAGES(void);
struct kobject *ib_register_peer_memory_client(const char *name);

static struct kobject *client;

static int __init start(void)
{
	GET_PAGES();
#ifdef CLIENT
	client = ib_register_peer_memory_client(__stringify(CLIENT));
#endif
	return client ? 0 : -EINVAL;
}

static void __exit stop(void)
{
	kobject_put(client);
}

module_init(start);
module_exit(stop);
