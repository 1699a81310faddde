# LeRobot's SmolVLA, with LeRobot's protocol. No RL settings have been published for it.
base: flow_grpo
model:
  path: HuggingFaceVLA/smolvla_libero
memory.trajectory_gib: 16  # it executes one action per chunk, so an episode has hundreds of observations
