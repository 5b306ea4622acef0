// A PCI driver with a device class, whose nodes devtmpfs creates. The including file gives the rest.
#include "standin.h"

static DEFINE_IDA(numbers);
static struct class *class;
static int major;

#define add_node(parent, minor, ...) device_create(class, parent, MKDEV(major, minor), NULL, __VA_ARGS__)
#define drop_node(minor) device_destroy(class, MKDEV(major, minor))

static inline void open_class(const char *name)
{
	major = register_chrdev(0, KBUILD_MODNAME, &node_ops);
	class = class_create(name);
}

static inline void close_class(void)
{
	class_destroy(class);
	unregister_chrdev(major, KBUILD_MODNAME);
}
