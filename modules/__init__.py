"""Kernel modules: plan what to load, load it, verify the result and explain a failure."""
