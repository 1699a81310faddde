"""`vla-rl plot`, and the learning curve that `train` writes."""
