# Plain GRPO on the shipped stacking policy.
base: tabletop_plain
env.camera_offset: 0.01  # stacking needs more precision than picking
train:
  steps: 40
  lr: 3e-4
eval.trials: 100
