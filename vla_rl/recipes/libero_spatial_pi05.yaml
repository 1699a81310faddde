# RLinf's pi0.5, which saw few demonstrations, with RLinf's GRPO settings for this suite.
base: flow_grpo
model:
  path: RLinf/RLinf-Pi05-LIBERO-SFT
  denoising_steps: 3
