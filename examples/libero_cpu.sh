#!/usr/bin/env bash
# RL on two real LIBERO tasks, without a GPU: ./examples/libero_cpu.sh [FOLDER] [key=value ...]
# It needs LIBERO's system packages (docs/install.md). If it is stopped, the same command resumes it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=runs/libero_cpu
if [[ $# -gt 0 && $1 != *=* ]]; then out=$1 && shift; fi
settings=("$@")
if ! { command -v vla-rl && python -m pip show -q hf-libero && python -c 'import pyarrow'; } >/dev/null 2>&1; then
  "$root/examples/install.sh" libero,data
  PATH=$root/.venv/bin:$PATH
fi
small=$root/examples/libero_small

vla-rl collect "$small/recipe.yaml" model.num_images=1 "$@" "output_dir=$out/demos"
# The tabletop policy, adapted to LIBERO's robot and given an L1 head.
vla-rl sft "$small/recipe.yaml" "demos.path=$out/demos" "model.path=$root/envs/tabletop/checkpoint" model.adapt=true \
  model.head=l1 model.action_std=0.2 "model.platform=$small/platform.yaml" "$@" "output_dir=$out/sft"
vla-rl train "$small/recipe.yaml" "model.path=$out/sft" "$@" "output_dir=$out/rl"

# Only these two evaluations use the benchmark's 50 initial states per task, its horizon and its exact rendering.
# Each scores the last checkpoint of a run.
score() {
  vla-rl eval --val-only libero_goal eval.tasks=7,8 device=cpu "model.path=$out/$1" "${settings[@]}" "output_dir=$out/$2"
}
score sft before
score rl after
vla-rl compare "$out/before" "$out/after"
