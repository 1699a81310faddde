# RL for SmolVLA's whole action expert on one GPU of 24 GB. For another suite, add env.suite=libero_goal.
base: libero_spatial_smolvla
model.executed_actions: 10  # its published scores execute 1, which takes ten times as many passes
train:
  groups: 16
  top_up: 3
  minibatch_episodes: 32
memory.trajectory_gib: 8
