"""`vla-rl table`."""
