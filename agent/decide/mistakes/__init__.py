"""Settings that are accepted and do nothing. `config check` fails on them, and the agent reports them."""
