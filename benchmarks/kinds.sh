#!/usr/bin/env bash
# Fine-tunes the shipped tabletop policy into an L1-head policy and an autoregressive one, each with partial success.
# Trains both on two seeds, and also the shipped policy with LoRA and with RLOO.
# Fails unless every run gains 20 percentage points on the 200 scored scenes.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=$(mktemp -d)
"$root/examples/install.sh"

run() {
  local command=$1 name=$2
  shift 2
  "$root/.venv/bin/vla-rl" "$command" tabletop_plain "output_dir=$out/$name" "$@" >"$out/$name.log" 2>&1
}

fine_tune() {
  run sft "$@" model.adapt=true sft.from_scratch=false sft.episodes=600
}

improve() {
  local name=$1 seed=$2
  shift 2
  run train "$name-seed$seed" "seed=$seed" train.steps=6 train.groups=32 train.lr=1.5e-4 "$@"
  "$root/.venv/bin/python" - "$out/$name-seed$seed" <<'PYTHON'
import json, pathlib, sys

folder = pathlib.Path(sys.argv[1])
first, *_, last = map(json.loads, (folder / "metrics.jsonl").open())
before, after = (row.get("test/success_rate", row["eval/success_rate"]) for row in (first, last))
print(f"{folder.name}: {before:.1%} to {after:.1%}")
sys.exit(round(after - before, 6) < 0.2)
PYTHON
}

echo "Runs and logs are in $out"
fine_tune l1 model.head=l1 sft.steps=300 sft.lr=1e-3
fine_tune openvla model.kind=openvla sft.steps=500 sft.lr=1.5e-3
for seed in 0 1; do
  improve l1 "$seed" "model.path=$out/l1" model.action_std=0.25
  improve openvla "$seed" "model.path=$out/openvla"
  improve lora "$seed" model.lora_rank=8 train.lr=2e-3 train.steps=5 eval.every=0
  improve rloo "$seed" algorithm.advantage=rloo train.steps=4 eval.every=0
done
