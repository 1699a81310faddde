"""What deterministic=true costs: the same tabletop steps with and without it, alternately."""

import subprocess
import sys
import tempfile
from statistics import median

from vla_rl import open_run

SETTINGS = ["train.steps=3", "train.groups=16", "eval.at_start=false", "eval.trials=1"]


def seconds_per_episode(deterministic: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["train", "tabletop_plain", *SETTINGS, f"deterministic={deterministic}", f"output_dir={folder}"]
        subprocess.run([sys.executable, "-m", "vla_rl", *command], check=True, capture_output=True)
        rows = open_run(folder).metrics
    parts = {part: [row[f"time/{part}"] / row["rollout/episodes"] for row in rows] for part in ("rollout", "update")}
    parts["step"] = list(map(sum, zip(*parts.values(), strict=True)))
    return {part: median(seconds) for part, seconds in parts.items()}


for _ in range(2):
    plain, exact = seconds_per_episode(False), seconds_per_episode(True)
    print(", ".join(f"{part} {exact[part] / plain[part]:.1f} times as long" for part in plain), flush=True)
