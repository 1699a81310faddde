#!/usr/bin/env bash
# Trains on a RoboTwin task: ROBOTWIN_ROOT=... ./examples/train_robotwin.sh TASK model.path=... [key=value ...]
# A checkpoint that vla-rl did not save also needs its family, such as model.preset=simplevla (docs/model.md).
set -euo pipefail
task=${1:?name a task, such as place_container_plate}
PATH="$(dirname "$0")/../.venv/bin:$PATH" exec vla-rl train "robotwin2_${task#robotwin2_}" "${@:2}"
