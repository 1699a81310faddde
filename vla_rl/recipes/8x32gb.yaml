# Full fine-tuning of a 7B policy on eight GPUs of 32 GB. Add it to any recipe: `vla-rl train libero_spatial+8x32gb`.
train:
  micro_batch_chunks: auto
memory:
  activation_checkpointing: true
  offload: optimizer  # leaves room for the simulators beside the gathered weights
  trajectory_gib: 8
