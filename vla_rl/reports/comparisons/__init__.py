"""`vla-rl compare`."""
