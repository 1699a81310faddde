# LeRobot's SmolVLA, with LeRobot's protocol. No RL settings have been published for it.
base: flow_grpo
model:
  path: HuggingFaceVLA/smolvla_libero
