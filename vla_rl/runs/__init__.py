"""A run's folder: its logs, who holds it, and whether a command continues it."""
