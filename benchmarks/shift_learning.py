"""Trains with and without camera shifts: python -m benchmarks.shift_learning {tabletop,libero} [key=value ...]

Each side learns from the scripted expert's episodes on the same scenes, and then by GRPO, where the clean side
simulates at least as many actions. It fails unless `vla-rl compare` finds the shifted side's last checkpoint better on
held-out camera shifts, with every seed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.command import vla_rl
from vla_rl import open_run
from vla_rl.utils.statistics import LEVEL

ROOT = Path(__file__).parents[1]
SMALL = ROOT / "examples" / "libero_small"
RECIPES = {"tabletop": ROOT / "examples" / "tabletop_shifts.yaml", "libero": SMALL / "shifts.yaml"}
# The tabletop policy on LIBERO's robot, as in examples/libero_cpu.sh.
ADAPTED = [f"model.path={ROOT / 'envs/tabletop/checkpoint'}", f"model.platform={SMALL / 'platform.yaml'}"]
ADAPTED += ["model.adapt=true", "model.head=l1", "model.action_std=0.2"]


def train(suite: str, run: Path, *settings: str) -> int:
    """Returns the number of actions that GRPO simulated."""
    common, demos, sft = [RECIPES[suite], "in_process=true", *settings], f"{run}_demos", f"{run}_sft"
    if suite == "libero":
        vla_rl("collect", *common, "model.num_images=1", f"output_dir={demos}")
        vla_rl("sft", *common, *ADAPTED, f"demos.path={demos}", "shifts.train=null", f"output_dir={sft}")
    else:
        vla_rl("sft", *common, f"output_dir={sft}")
    vla_rl("train", *common, f"model.path={sft}", "shifts.eval=camera", f"output_dir={run}")
    return open_run(run).metrics[-1]["env_steps"]


def shifts_help(suite: str, output: Path, *settings: str) -> bool:
    clean, shifted = output / "clean", output / "shifted"
    actions = train(suite, shifted, *settings, "shifts.train=camera")
    clean_actions = train(suite, clean, *settings, f"train.env_steps={actions}")
    print(vla_rl("compare", clean, shifted) + f"A simulated {clean_actions:,} actions, and B {actions:,}.")
    vla_rl("report", clean, shifted, "--output", output / "report.html")
    [camera] = json.loads(vla_rl("compare", "--json", clean, shifted))["shifts"]
    return clean_actions >= actions and camera["difference"] > 0 and camera["p"] < LEVEL


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=RECIPES)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--output", type=Path, help="a folder for the runs, which are resumed if they are there")
    arguments = parser.parse_intermixed_args()
    output, missed = arguments.output or Path(tempfile.mkdtemp()), []
    for seed in arguments.seeds:
        if not shifts_help(arguments.suite, output / f"seed{seed}", *arguments.overrides, f"seed={seed}"):
            missed.append(seed)
    print(f"No gain is shown with the seeds {missed}." if missed else "Training under shifts is better.")
    print(f"The runs and each seed's report.html are in {output}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
