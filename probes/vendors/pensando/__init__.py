"""AMD Pensando's AI NICs."""
