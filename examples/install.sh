#!/usr/bin/env bash
# Installs this checkout into .venv, with the extras named: ./examples/install.sh libero,wandb
# It needs no root. PYTHON chooses the interpreter, VENV another folder, and CONSTRAINTS a constraints file for pip.
set -euo pipefail
venv=${VENV:+$(realpath -m "$VENV")}
constraints=${CONSTRAINTS:+$(realpath -e "$CONSTRAINTS")}
cd "$(dirname "$0")/.."
extras=${1:-}
python=${PYTHON:-python3}
venv=${venv:-.venv}

stamp="$venv/installed-$extras"
inputs=(pyproject.toml ${constraints:+"$constraints"})
cat "${inputs[@]}" | cmp -s - "$stamp" && exit

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "vla-rl needs Python 3.11 or newer. Name one with PYTHON=/path/to/python." >&2
    exit 2
  fi
  # Debian and Ubuntu leave pip's installer out of their Python, so any other pip, or uv, stands in for it.
  "$python" -m venv --without-pip "$venv"
  if ! { "$venv/bin/python" -m ensurepip --default-pip || "$python" -m pip --python "$venv/bin/python" install pip ||
    uv pip install --python "$venv/bin/python" pip; } >/dev/null 2>&1; then
    echo "$python has no pip. Install python3-venv or uv, or name another with PYTHON=/path/to/python." >&2
    exit 2
  fi
fi
echo "Installing vla-rl into $venv. The first time, torch makes this a download of a few GB."
# LIBERO's MuJoCo from the start, wherever it has a wheel: pip cannot cleanly go back to it from 4.x.
"$venv/bin/python" -m pip install -qq --disable-pip-version-check ${constraints:+-c "$constraints"} \
  --editable ".${extras:+[$extras]}" "mujoco==3.3.2; python_version < '3.14'"
cat "${inputs[@]}" >"$stamp"
