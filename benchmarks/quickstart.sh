#!/usr/bin/env bash
# Times the quickstart on three seeds, then in bf16 on two ranks. Fails unless each run goes from under 50% to over
# 85% on the 200 scored scenes, and the quickstart does so within 6 minutes.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=$(mktemp -d)
"$root/examples/install.sh"

measure() {
  local name=$1 limit=$2 began=$SECONDS
  shift 2
  "$root/examples/quickstart.sh" "output_dir=$out/$name" "$@" >"$out/$name.log" 2>&1
  "$root/.venv/bin/python" - "$out/$name" $((SECONDS - began)) "$limit" <<'PYTHON'
import json, pathlib, sys

folder, seconds, limit = pathlib.Path(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
first, *_, last = map(json.loads, (folder / "metrics.jsonl").open())
before, after = (row.get("test/success_rate", row["eval/success_rate"]) for row in (first, last))
print(f"{folder.name}: {before:.1%} to {after:.1%} in {seconds:.0f} s and {last['env_steps']} simulator steps")
sys.exit(not (before < 0.5 and after > 0.85 and seconds < limit))
PYTHON
}

echo "Runs and logs are in $out"
for seed in 0 1 2; do measure "seed$seed" 360 "seed=$seed"; done
measure bf16-two-ranks inf precision=bf16 ranks=2
