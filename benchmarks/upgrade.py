"""Stores runs with an earlier release, and opens and continues them with this one.

python -m benchmarks.upgrade OLD_VENV/bin/vla-rl
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from vla_rl.config.roles import declared_roles, role_of
from vla_rl.config.schema import Config

NOW = [sys.executable, "-m", "vla_rl"]
SMALL = ["eval.trials=3", "rollout.envs_per_rank=16", "deterministic=true"]
STEPS = ["train.steps=12", "train.save_every=1"]
JOBS = {
    "full": ["train", "tabletop", *STEPS, *SMALL],
    "lora": [
        "train",
        "tabletop+1x24gb",
        *STEPS,
        "train.top_up=0",
        "train.groups=8",
        "train.micro_batch_chunks=64",
        *SMALL,
    ],
    "sft": ["sft", "tabletop", "model.path=full", "demos.path=data", "sft.steps=600", "sft.save_every=50", *SMALL],
}


def run(*command: str, folder: Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, f"{' '.join(command)}\n{done.stdout}{done.stderr}"
    return done.stdout


def stop_after_a_save(*command: str, folder: Path) -> None:
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as job:
        assert job.stdout and any(line.startswith("Saved") for line in job.stdout)
        job.terminate()
        job.stdout.read()
    assert job.returncode == 143, f"{' '.join(command)} exited with {job.returncode}"


def main(old: str, folder: Path) -> None:
    run(old, "collect", "tabletop", "collect.source=expert", "collect.episodes=20", "output_dir=data", folder=folder)
    run(old, "eval", "--val-only", "tabletop", *SMALL, "output_dir=score", folder=folder)
    assert "20" in run(*NOW, "data", "data", "--sheet", "sheet.png", folder=folder)
    for name, job in JOBS.items():
        command, record = [*job, f"output_dir={name}"], folder / name / "run.json"
        stop_after_a_save(old, *command, folder=folder)
        before = json.loads(record.read_text())["settings"]
        output = run(*NOW, *command, folder=folder)
        after = json.loads(record.read_text())
        roles = {key: role_of(key, declared_roles(Config)) for key in before}
        read = [key for key, role in roles.items() if role.is_read(job[0], before) and role.effect != "location"]
        changed = [key for key in read if after["settings"].get(key) != before[key]]
        assert after["finished"] and not changed and "continued from step 0" not in output, changed
        print(name, *(line for line in output.splitlines() if "continued from" in line or "earlier release" in line))

    stop_after_a_save(old, *JOBS["lora"], "output_dir=adapter", folder=folder)
    run(*NOW, "export", "adapter", "merged", folder=folder)
    run(*NOW, "eval", "--val-only", "tabletop", *SMALL, "model.path=adapter", "output_dir=again", folder=folder)
    run(*NOW, "report", "score", "adapter", *JOBS, folder=folder)
    print(run(*NOW, "compare", "score", "again", folder=folder).splitlines()[-2])
    print(run(*NOW, "table", "score", *JOBS, folder=folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(str(Path(sys.argv[1]).absolute()), Path(scratch))
