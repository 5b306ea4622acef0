"""Gives a vendor's cards the MIG layout that is asked for, and keeps it."""
