"""Resolves a config and checks it, before any worker starts."""
