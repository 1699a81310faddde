"""Checks of a machine. `vla-rl doctor` runs them all, and every job runs the quick ones."""
