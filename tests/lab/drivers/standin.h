// What the stand-in drivers share: character devices that open and do nothing.
#pragma once
#include <linux/fs.h>
#include <linux/idr.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

static const struct file_operations __maybe_unused node_ops = { .owner = THIS_MODULE };

// Each card's number is kept as its driver data.
#define NUMBER(card) ((int)(long)pci_get_drvdata(card))

// Neighbours swap numbers, so that nothing can get by with counting in bus order.
static inline int number_card(struct ida *numbers, struct pci_dev *card)
{
	pci_set_drvdata(card, (void *)(long)(ida_alloc(numbers, GFP_KERNEL) ^ 1));
	return NUMBER(card);
}

static inline void release_number(struct ida *numbers, struct pci_dev *card)
{
	ida_free(numbers, NUMBER(card) ^ 1);
}

MODULE_LICENSE("GPL");
