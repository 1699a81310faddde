"""Simulator plugins, installed as `vla_rl.envs`."""
