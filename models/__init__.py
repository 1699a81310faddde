"""Model plugins, installed as `vla_rl.models`."""
