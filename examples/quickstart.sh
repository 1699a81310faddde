#!/usr/bin/env bash
# Installs vla-rl and improves the shipped tabletop policy with GRPO. Extra key=value settings are passed on.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/examples/install.sh"
exec "$root/.venv/bin/vla-rl" train tabletop eval.videos=1 "$@"
