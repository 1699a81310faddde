"""Finding, opening, merging and exporting checkpoints of any kind."""
