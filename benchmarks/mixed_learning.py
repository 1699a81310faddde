"""Trains one policy on stacking and picking together: python -m benchmarks.mixed_learning

`vla-rl sft tabletop_mixed` gives a policy that does both. GRPO then trains it, once for each seed. It fails unless
`vla-rl compare` finds a gain on both suites, with a Holm-corrected p below 0.05, on scenes that are only scored. It
also fails unless an evaluation of the mix has the outcomes and lengths of an evaluation of each suite.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.command import vla_rl
from vla_rl import open_run
from vla_rl.utils.statistics import LEVEL

SFT_SEED = 100
MIX, SUITES = "tabletop_mixed", ("tabletop_stack", "tabletop")


def job(command: str, recipe: str, folder: Path, *settings: str) -> Path:
    vla_rl(*command.split(), recipe, "in_process=true", *settings, f"output_dir={folder}")
    return folder


def improves_on_both(before: Path, after: Path) -> bool:
    suites = json.loads(vla_rl("compare", "--json", before, after))["labels"]
    for suite in suites:
        (low, high), scores = suite["interval"], f"{suite['a']:.1%} to {suite['b']:.1%} of {suite['pairs']}"
        print(f"{after.name}, {suite['value']}: {scores}, [{low:+.1%}, {high:+.1%}], p={suite['p_holm']:.2g}")
    return sum(suite["difference"] > 0 and suite["p_holm"] < LEVEL for suite in suites) == len(SUITES)


def has_the_same_episodes(model: str, output: Path) -> bool:
    def episodes(recipe: str) -> list[tuple[int, bool, int]]:
        folder = job("eval --val-only", recipe, output / recipe, model, "eval.trials=20", "deterministic=true")
        return [(e["trial"], e["success"], e["steps"]) for e in open_run(folder).results["episodes"]]

    mixed, separate = episodes(MIX), [episode for suite in SUITES for episode in episodes(suite)]
    same = sum(a == b for a, b in zip(mixed, separate, strict=True))
    print(f"{same} of {len(mixed)} episodes are as in separate evaluations.")
    return same == len(mixed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--start", type=Path, help="a finished `vla-rl sft tabletop_mixed`; default: run it first")
    parser.add_argument("--output", type=Path, help="a folder for the runs, which are resumed if they are there")
    arguments = parser.parse_args()
    output = arguments.output or Path(tempfile.mkdtemp())
    start = arguments.start or job("sft", MIX, output / "sft", f"seed={SFT_SEED}", "sft.evaluate=false")
    model = f"model.path={start}"
    before, missed = job("eval --val-only", MIX, output / "before", model), []
    for seed in arguments.seeds:
        after = job("train", MIX, output / f"seed{seed}", model, f"seed={seed}", "eval.every=0", "eval.at_start=false")
        if not improves_on_both(before, after):
            missed.append(seed)
    print(f"No significant gain on both suites with the seeds {missed}." if missed else "Both suites improved.")
    return not has_the_same_episodes(model, output) or bool(missed)


if __name__ == "__main__":
    sys.exit(main())
