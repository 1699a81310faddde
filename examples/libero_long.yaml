# SimpleVLA-RL's protocol on LIBERO-Long. docs/evaluation.md has the commands and the figures to expect.
base: libero_10
model:
  use_proprio: false
eval:
  protocol: simplevla
train:
  protocol: simplevla  # it trains and validates on the initial states that it is scored on
  steps: 700
