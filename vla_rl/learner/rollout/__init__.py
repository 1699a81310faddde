"""The rollout loop of a rank, and its env actors. Nothing here imports torch."""
