"""Flow-matching policies: pi0, pi0.5 and SmolVLA, in the layouts of LeRobot and of openpi and RLinf."""
