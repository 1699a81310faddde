#!/usr/bin/env bash
# Scores several recipes and prints one table. {} in a setting stands for the recipe, without "robotwin2_":
#   ./examples/sweep.sh runs/sweep robotwin2_lift_pot robotwin2_click_bell -- 'model.path=checkpoints/{}'
# Recipes that already have results are not run again, and one that fails does not stop the others.
set -euo pipefail
PATH="$(dirname "$0")/../.venv/bin:$PATH"
out=${1:?name an output folder, then the recipes}
shift
recipes=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do recipes+=("$1") && shift; done
settings=("${@:2}")
folders=()
for recipe in "${recipes[@]:?name at least one recipe}"; do
  name=$(basename "$recipe" .yaml)
  folders+=("$out/$name")
  [ -f "$out/$name/results.json" ] ||
    vla-rl eval --val-only "$recipe" "${settings[@]//\{\}/${name#robotwin2_}}" "output_dir=$out/$name" || true
done
vla-rl table --each -- "${folders[@]}"
