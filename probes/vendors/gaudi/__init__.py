"""Intel's Gaudi accelerators."""
