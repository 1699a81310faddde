"""Advantages, the group filter, the loss and the schedule: pure functions. `custom` brings in a user's own."""
