"""Scoring a policy, and the results file."""
