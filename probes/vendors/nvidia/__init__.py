"""NVIDIA's GPUs and NVSwitches."""
