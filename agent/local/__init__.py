"""Files that the agent keeps on the host."""
