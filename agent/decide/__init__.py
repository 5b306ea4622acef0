"""Turns facts, configuration and memory into the node state and actions. Nothing here does any I/O."""
