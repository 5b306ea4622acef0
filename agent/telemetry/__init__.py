"""Samples devices and follows the kernel log. Readings are kept apart from the node state."""
