base: tabletop_plain
env.camera_offset: 0.01
eval.trials: 100
