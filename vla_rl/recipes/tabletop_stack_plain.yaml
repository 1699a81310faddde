base: tabletop_plain
eval.trials: 100
