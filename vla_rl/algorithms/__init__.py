"""GRPO and its parts: groups, dynamic sampling, advantages and losses. `custom` loads a user's own functions."""
