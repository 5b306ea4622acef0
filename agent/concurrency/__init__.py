"""The asyncio and thread helpers that the daemon's tasks share."""
