"""Checks and measures vla-rl on one GPU, in at most 9 minutes. docs/gpu.md describes the stages."""
