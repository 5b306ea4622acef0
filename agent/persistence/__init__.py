"""What outlasts a restart, and the rules for its format. `agent.local` writes it to disk."""
