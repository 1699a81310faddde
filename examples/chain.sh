#!/usr/bin/env bash
# From demonstrations to a served policy, on the tabletop suite: ./examples/chain.sh [FOLDER] [key=value ...]
# It takes a quarter of an hour on two cores. If it is stopped, the same command resumes it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=runs/chain
if [[ $# -gt 0 && $1 != *=* ]]; then out=$1 && shift; fi
if ! { command -v vla-rl && python -c 'import aiohttp, pyarrow'; } >/dev/null 2>&1; then
  "$root/examples/install.sh" data,serve
  PATH=$root/.venv/bin:$PATH
fi
# openpi-client pins NumPy below 2, but works with NumPy 2.
python -c 'import openpi_client, websockets' 2>/dev/null || python -m pip install -q --no-deps openpi-client websockets

vla-rl collect tabletop collect.source=expert collect.episodes=3000 "$@" "output_dir=$out/demos"
vla-rl sft tabletop "demos.path=$out/demos" "$@" "output_dir=$out/sft"
vla-rl train tabletop_plain "model.path=$out/sft" train.steps=10 train.groups=32 train.lr=1.5e-4 eval.videos=1 \
  "$@" "output_dir=$out/rl"
[ -d "$out/policy" ] || vla-rl export "$out/rl" "$out/policy"

# The robot's client must see what an evaluation sees.
vla-rl eval --val-only tabletop "model.path=$out/policy" deterministic=true "$@" "output_dir=$out/score"
vla-rl serve "$out/policy" --deterministic --device cpu --port 0 >"$out/serve.log" 2>&1 &
trap 'kill $! && wait' EXIT
python "$root/examples/openpi_client.py" tabletop "$@" --server-log "$out/serve.log" --results "$out/score"

vla-rl compare "$out/sft" "$out/score"
