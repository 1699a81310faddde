# LeRobot's pi0.5, with LeRobot's protocol. No RL settings have been published for it.
base: flow_grpo
model:
  path: lerobot/pi05_libero_finetuned
