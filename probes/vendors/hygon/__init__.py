"""Hygon's DCUs."""
