"""Where the configuration comes from, and which of its paths may be written to."""
