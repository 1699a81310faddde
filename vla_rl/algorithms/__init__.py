"""Advantages, the group filter and the loss: pure functions."""
