"""AMD's Instinct GPUs."""
