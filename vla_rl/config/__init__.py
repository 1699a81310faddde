"""Typed settings, read from a recipe and `key=value` overrides."""
