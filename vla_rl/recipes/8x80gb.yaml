# Full fine-tuning of a 7B policy on eight GPUs of 80 GB. Add it to any recipe: `vla-rl train libero_spatial+8x80gb`.
train:
  micro_batch_chunks: auto
memory:
  trajectory_gib: 16
