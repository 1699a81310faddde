#!/usr/bin/env bash
# Scores several recipes and prints one table. {} in a setting is replaced by the recipe's name, without "robotwin2_":
#   ./examples/sweep.sh runs/sweep robotwin2_lift_pot robotwin2_click_bell -- 'model.path=checkpoints/{}'
# Recipes that already have results are not run again, and one that fails does not stop the others.
# If the folder holds results of other settings or weights, nothing is run and no table is printed.
set -euo pipefail
PATH="$(dirname "$0")/../.venv/bin:$PATH"
out=${1:?name an output folder, then the recipes}
shift
recipes=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do recipes+=("$1") && shift; done
settings=("${@:2}")

folder_of() { printf '%s/%s' "$out" "$(basename -- "$1" .yaml)"; }
score() {
  local name
  name=$(basename -- "$1" .yaml)
  vla-rl eval --val-only "$1" "${settings[@]//\{\}/${name#robotwin2_}}" "output_dir=$(folder_of "$1")"
}

folders=()
to_score=()
for recipe in "${recipes[@]:?name at least one recipe}"; do
  folder=$(folder_of "$recipe")
  for other in "${folders[@]}"; do
    [ "$other" != "$folder" ] || { echo "Two recipes would both write to $folder. Rename one." >&2 && exit 2; }
  done
  folders+=("$folder")
done
for recipe in "${recipes[@]}"; do
  if [ ! -f "$(folder_of "$recipe")/results.json" ]; then
    to_score+=("$recipe")
  elif ! score "$recipe"; then  # for a finished run, this only checks that the settings and weights are the same
    echo "The results in $(folder_of "$recipe") are not known to be of these settings. Sweep into a new folder." >&2
    exit 2
  fi
done
for recipe in "${to_score[@]}"; do score "$recipe" || true; done
vla-rl table --each -- "${folders[@]}"
