#!/usr/bin/env bash
# Trains on one node. From the checkout, on a login node with a network:
#   vla-rl download libero_10 && sbatch examples/slurm.sh libero_10 [key=value ...]
#SBATCH --job-name=vla-rl
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=48:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
recipe=${1:?name a recipe}
export HF_HUB_OFFLINE=1
# SLURM runs a copy of this script, so $0 does not lead to the checkout.
PATH="${SLURM_SUBMIT_DIR:-.}/.venv/bin:$PATH" exec vla-rl train "$recipe" "output_dir=runs/slurm-${SLURM_JOB_ID:?use sbatch}" "${@:2}"
