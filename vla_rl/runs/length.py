"""A run cannot be continued as a shorter one than it already is: its score would pass for that of less training."""

import math

from vla_rl.algorithms.scenes import State
from vla_rl.algorithms.weighting import scene_counts
from vla_rl.config.recipe import dotted
from vla_rl.config.schema import Config
from vla_rl.errors import InputError
from vla_rl.runs.folder import RunFolder
from vla_rl.storage.manifest import read_manifest
from vla_rl.suite import open_suite


def refuse_shorter_run(folder: RunFolder, config: Config, job_name: str) -> None:
    """Raises if `config` would have ended the run before its latest checkpoint."""
    if not (steps := folder.saved_steps()):
        return
    step, values = steps[-1], dotted(config)
    minimums = {f"{job_name}.steps": step} | (_minimum_budgets(folder, step, config) if job_name == "train" else {})
    for key, minimum in minimums.items():
        if (values.get(key) or math.inf) < minimum:
            raise InputError(
                f"The run in {folder.path} has already trained for {step} steps, and {key}={values[key]} would have "
                f"ended it earlier. Set at least {key}={minimum}, or choose a new output_dir."
            )


def _minimum_budgets(folder: RunFolder, step: int, config: Config) -> dict[str, int]:
    """The lowest train.env_steps and train.epochs with which training reaches `step`."""
    # The step that uses up train.env_steps is completed, so only the earlier ones have to stay below it.
    used = max((row.get("env_steps", 0) for row in folder.metrics.rows if 0 < row["step"] < step), default=0)
    minimums = {"train.env_steps": used + 1}
    if config.train.epochs and (manifest := read_manifest(folder.checkpoint(step))):
        groups = State.model_validate(manifest.progress).groups
        minimums["train.epochs"] = math.ceil(groups / sum(scene_counts(config, open_suite(config.env))))
    return minimums
