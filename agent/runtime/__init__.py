"""Changing a container runtime's configuration, and taking the change back."""
