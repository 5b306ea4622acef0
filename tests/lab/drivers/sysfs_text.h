// Directories and files of fixed text in sysfs. Each goes when its owner is unbound or deleted.
#include <linux/device.h>

struct text_file {
	struct bin_attribute attribute;
	struct kobject *directory;
	const char *text;
};

static inline ssize_t read_text(struct file *unused, struct kobject *directory, struct bin_attribute *attribute,
				char *buffer, loff_t offset, size_t size)
{
	const char *text = container_of(attribute, struct text_file, attribute)->text;

	return memory_read_from_buffer(buffer, size, &offset, text, strlen(text));
}

static inline void drop_text(void *data)
{
	struct text_file *file = data;

	sysfs_remove_bin_file(file->directory, &file->attribute);
}

static inline void add_file(struct device *owner, struct kobject *directory, const char *name, const char *text)
{
	struct text_file *file = devm_kzalloc(owner, sizeof(*file), GFP_KERNEL);

	file->attribute = (struct bin_attribute){ .attr = { name, 0444 }, .size = PAGE_SIZE, .read = read_text };
	file->directory = directory;
	file->text = text;
	WARN_ON(sysfs_create_bin_file(directory, &file->attribute) || devm_add_action(owner, drop_text, file));
}

static inline void drop_directory(void *directory)
{
	kobject_put(directory);
}

static inline struct kobject *add_named(struct device *owner, struct kobject *parent, const char *name)
{
	struct kobject *directory = kobject_create_and_add(name, parent);

	WARN_ON(!directory || devm_add_action(owner, drop_directory, directory));
	return directory;
}

// These take a format and its arguments last.
#define add_text(owner, directory, name, ...) \
	add_file(owner, directory, name, devm_kasprintf(owner, GFP_KERNEL, __VA_ARGS__))
#define add_directory(owner, parent, ...) add_named(owner, parent, devm_kasprintf(owner, GFP_KERNEL, __VA_ARGS__))
