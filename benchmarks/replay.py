"""Evaluates with deterministic=true, replays up to 100 episodes of each kind of scene, and counts the equal ones.

python -m benchmarks.replay OUTPUT_DIR RECIPE [key=value ...]
"""

import re
import sys

from benchmarks.command import vla_rl
from vla_rl import open_run

folder, *job = sys.argv[1:]
vla_rl("eval", "--val-only", *job, "deterministic=true", f"output_dir={folder}")
results, all_equal = open_run(folder).results, True
for shift, scores in {None: results, **results.get("shifts", {})}.items():
    printed = vla_rl("replay", folder, "--limit=100", *([f"--shift={shift}"] if shift else []))
    evaluated = {(e["task"], e["trial"], e["success"], e["steps"]) for e in scores["episodes"]}
    found = re.findall(r"\| task (\d+) .*, trial (\d+).* \| (success|failure) after (\d+) action", printed)
    replayed = {(int(task), int(trial), outcome == "success", int(steps)) for task, trial, outcome, steps in found}
    lengths = [steps for *_, steps in replayed]
    print(
        f"{shift or 'clean'}: {len(replayed & evaluated)} of {len(replayed)} as evaluated, with "
        f"{sum(episode[2] for episode in replayed)} successes, and {min(lengths)} to {max(lengths)} actions. "
        f"{printed.splitlines()[-1]}"
    )
    all_equal &= replayed <= evaluated
sys.exit(not all_equal)
