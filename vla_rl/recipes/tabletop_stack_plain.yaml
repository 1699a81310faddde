base: tabletop_plain
env.camera_offset: 0.011
eval.trials: 100
