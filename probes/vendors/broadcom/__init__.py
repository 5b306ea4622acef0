"""Broadcom's NetXtreme NICs with RoCE."""
