"""Runs, grouped into methods with seeds: what `table`, `plot` and `compare` share."""
