"""Applies the requested MIG layout to a vendor's cards, and maintains it."""
