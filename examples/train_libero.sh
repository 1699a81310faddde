#!/usr/bin/env bash
# Trains on a LIBERO suite: ./examples/train_libero.sh spatial|object|goal|10|90 [key=value ...]
set -euo pipefail
suite=${1:?name a suite: spatial, object, goal, 10 or 90}
PATH="$(dirname "$0")/../.venv/bin:$PATH" exec vla-rl train "libero_${suite#libero_}" "${@:2}"
