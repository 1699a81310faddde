# A 7B policy on one GPU of 24 GB, with LoRA. Add it to any recipe: `vla-rl train libero_spatial+1x24gb`.
model:
  lora_rank: 32
train:
  groups: 16  # one minibatch, so an optimiser step follows each rollout
  micro_batch_chunks: auto
  lr: 1e-4  # RLinf's, for GRPO at this rank
sft:
  batch_chunks: 16
  lr: 5e-4  # OpenVLA's, at this rank and batch
memory:
  activation_checkpointing: true
  trajectory_gib: 8
