# The shipped policy, from 35% to over 90% in a minute or two. docs/learning.md has the reasons.
base: tabletop_plain
train:
  steps: 40
  lr: 3e-4
algorithm:
  cutoff: 1.25
  first_cutoff: 14  # a pick takes about 11 actions
