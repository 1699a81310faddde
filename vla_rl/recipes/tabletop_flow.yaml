# GRPO by Flow-SDE on the shipped SmolVLA. docs/flow.md has the results.
base: tabletop_plain
sft:  # `vla-rl sft tabletop_flow` makes a policy like the shipped one
  episodes: 1200
  steps: 1500
  lr: 3e-3
  label_smoothing: 0
