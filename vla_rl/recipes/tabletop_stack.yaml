base: tabletop_stack_plain
train.lr: 2e-4
algorithm:
  cutoff: 1.5
  first_cutoff: 28  # a stack takes about 19 actions
