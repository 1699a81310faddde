# A 7B policy on one card of 24 GB, with LoRA. Add it to any recipe: `vla-rl train libero_spatial+1x24gb`.
model:
  lora_rank: 32
train:
  micro_batch_chunks: auto
  lr: 5e-5  # ten times that of full fine-tuning; not tuned on a 7B policy
memory:
  activation_checkpointing: true
  trajectory_gib: 8
