#!/usr/bin/env bash
# Scores a policy on a RoboTwin task: ROBOTWIN_ROOT=... ./examples/eval_robotwin.sh TASK model.path=... [key=value ...]
# A checkpoint that vla-rl did not save also needs its family, such as model.preset=simplevla (docs/model.md).
set -euo pipefail
task=${1:?name a task, such as place_container_plate}
PATH="$(dirname "$0")/../.venv/bin:$PATH" exec vla-rl eval --val-only "robotwin2_${task#robotwin2_}" "${@:2}"
