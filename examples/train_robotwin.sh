#!/usr/bin/env bash
# Trains on a RoboTwin task: ROBOTWIN_ROOT=... ./examples/train_robotwin.sh TASK model.path=... [key=value ...]
set -euo pipefail
task=${1:?name a task, such as place_container_plate}
PATH="$(dirname "$0")/../.venv/bin:$PATH" exec vla-rl train "robotwin2_${task#robotwin2_}" "${@:2}"
