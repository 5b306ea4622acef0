"""Work that happens only on request: driver reloads and installs, MIG layout changes, and cleanup."""
