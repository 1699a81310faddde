# A policy of 0.3M parameters on two tasks of libero_goal, for examples/libero_cpu.sh.
base: libero_goal
device: cpu
env:
  fidelity: fast
  fast_frame_size: 64
  max_steps: 104
  # Validation must not look at the benchmark's initial states, which give the final score.
  eval_starts: fresh
  eval_fidelity: fast
collect:
  source: expert
  episodes: 60
sft:
  steps: 1300
  batch_chunks: 32
  lr: 1e-3
  cycle_beta1: true  # as in the run that docs/benchmarks.md reports
  augment: false
  pad_chunks: true
rollout:
  temperature: 1.0
train:
  steps: 12
  tasks: [7, 8]
  groups: 8
  top_up: 0.5
  minibatch_episodes: 16
  micro_batch_chunks: 128
  lr: 1e-4
eval:
  tasks: [7, 8]
  trials: 20
  every: 2
  held_out: false  # the fresh states are held out already
