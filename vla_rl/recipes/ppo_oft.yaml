# RLinf's PPO for OpenVLA-OFT on ManiSkill. It has published none for LIBERO.
base: ppo
for_kinds: [openvla_oft, openvla]
model.lora_rank: 32
algorithm:
  dual_clip: 3
  time_limit: truncates
critic:
  level: action
  lr: 3e-3
train:
  lr: null  # 1e-4 with LoRA
  episodes: 256
  minibatch_chunks: 640
  max_grad_norm: 10
