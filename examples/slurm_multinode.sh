#!/usr/bin/env bash
# Trains on several nodes: starts Ray on each, and then does what slurm.sh does. From the checkout:
#   vla-rl download libero_10 && sbatch --nodes=4 examples/slurm_multinode.sh libero_10+8x80gb [key=value ...]
#SBATCH --job-name=vla-rl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=48:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
: "${1:?name a recipe}"
workers=$((${SLURM_JOB_NUM_NODES:?use sbatch} - 1))
checkout=${SLURM_SUBMIT_DIR:-.}
PATH=${VENV:-$checkout/.venv}/bin:$PATH
node=("$(command -v python)" -m vla_rl.runtime.node)

# The token is in no file and on no command line. Other users cannot read a process's environment.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token HF_HUB_OFFLINE=1

# A node prints one line when it is up, and stops when its input closes. This script holds that input open as file 3.
pipes=$(mktemp -d)
mkfifo "$pipes/input" "$pipes/head" "$pipes/workers"
exec 3<>"$pipes/input"
trap 'exec 3>&-; rm -r "$pipes"; wait' EXIT
no_ray() { echo "Ray did not start on every node." >&2 && exit 1; }

"${node[@]}" ${HEAD_SUFFIX:+--host "$SLURMD_NODENAME$HEAD_SUFFIX"} <"$pipes/input" >"$pipes/head" 3>&- &
read -r address <"$pipes/head" || no_ray
if ((workers)); then
  srun --nodes=$workers --ntasks=$workers --exclude="$SLURMD_NODENAME" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    --export=ALL --kill-on-bad-exit=1 "${node[@]}" --join "$address" <"$pipes/input" >"$pipes/workers" 3>&- &
  exec 4<"$pipes/workers"
  for ((up = 0; up < workers; up++)); do read -r -u 4 || no_ray; done
fi

# shellcheck source=examples/slurm.sh
source "$checkout/examples/slurm.sh" "$@" "ray.address=$address"
