"""Demonstrations in the formats that people have. Nothing here imports torch."""
