"""A policy behind the protocols that robot clients speak."""
