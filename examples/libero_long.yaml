# SimpleVLA-RL's protocol on LIBERO-Long. docs/reproducing.md has the commands and the figures to expect.
base: libero_10
model:
  num_images: 1
  use_proprio: false
env:
  max_steps: 512
  train_starts: benchmark  # it trains on the starts that it is scored on
train:
  steps: 700
