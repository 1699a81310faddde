"""Trains `tabletop_zero` with and without its curriculum: python -m benchmarks.curriculum_learning

The methods are `curriculum`, the recipe; `without`, the same with no curriculum; `plain`, for plain GRPO; and `sft`, on
the curriculum's demonstrations. `without` and `plain` simulate at least as many actions as `curriculum` did, its
demonstrations and replayed actions included. Success is greedy, from the normal starts of the 200 scored scenes.

It fails unless every seed starts under 2% and ends over 60% with the curriculum, and under 10% with plain GRPO.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.command import vla_rl
from vla_rl import Scene, open_run
from vla_rl.config.recipe import load_config
from vla_rl.envs.tabletop.suite import TabletopSuite

RECIPE = "tabletop_zero"
METHODS = ("curriculum", "plain", "sft", "without")
START, GOAL, PLAIN = 0.02, 0.6, 0.1


class MovedCamera(TabletopSuite):
    """`tabletop` records its expert with the camera in its original place, which would teach `sft` nothing new."""

    dataset = "tabletop"

    def demonstration_scene(self, task: int, trial: int) -> Scene:
        return self.scene("train", task, trial)


def command(method: str, runs: Path) -> list[str]:
    if method == "curriculum":
        return ["train", RECIPE]
    config = load_config(RECIPE)
    if method == "sft":
        episodes = config.curriculum.demos_per_task * len(MovedCamera.tasks)
        data = [f"env.suite={__file__}:MovedCamera", f"sft.episodes={episodes}", "sft.held_out=0"]
        return ["sft", RECIPE, *data, "sft.from_scratch=false", "sft.steps=300", "sft.lr=1e-3"]
    recipe = [RECIPE, "curriculum.source=null"] if method == "without" else ["tabletop_plain"]
    same = [f"env.camera_offset={config.env.camera_offset}", f"train.env_steps={totals(runs / 'curriculum')[0]}"]
    return ["train", *recipe, *same, "train.steps=10000", "train.patience=10000", "eval.at_start=false"]


def totals(run: Path) -> tuple[int, int, int]:
    """The actions that were simulated, those of them that were replayed, and the training steps with an update."""
    rows = open_run(run).metrics
    replayed = sum(row.get("curriculum/replayed_steps", 0) for row in rows)
    return rows[-1]["env_steps"], replayed, sum("update/loss" in row for row in rows)


def success(results: Path) -> float:
    return json.loads(results.read_text())["success_rate"]


def is_as_claimed(method: str, seed: int, runs: Path) -> bool:
    run = runs / method
    vla_rl(*command(method, runs), "in_process=true", "eval.every=0", f"seed={seed}", f"output_dir={run}")
    after = success(run / "results.json")
    cost = "" if method == "sft" else ", after {:,} actions ({:,} replayed) and {} updates".format(*totals(run))
    if method != "curriculum":
        print(f"seed {seed}, {method}: {after:.1%}{cost}", flush=True)
        return method != "plain" or after < PLAIN
    before = success(run / "results.start.json")
    print(f"seed {seed}, {method}: {before:.1%} to {after:.1%}{cost}", flush=True)
    return before < START and after > GOAL


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="the recipe was tuned on seed 0")
    parser.add_argument("--output", type=Path, help="a folder for the runs, which are resumed if they are there")
    arguments = parser.parse_args()
    output = arguments.output or Path(tempfile.mkdtemp())
    missed = [
        f"{method} with seed {seed}"
        for method in dict.fromkeys(["curriculum", *arguments.methods])  # it sets the others' budget
        for seed in arguments.seeds
        if not is_as_claimed(method, seed, output / f"seed{seed}")
    ]
    print(f"Out of bounds: {', '.join(missed)}." if missed else "Every run is within its bounds.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
