"""Saving the ranks' weights in the run folder."""

from vla_rl.checkpoint import reopen_checkpoint
from vla_rl.config.recipe import dotted
from vla_rl.errors import RunError
from vla_rl.evaluation.results import Weights
from vla_rl.runtime.job import Job
from vla_rl.tracking import console


def save_checkpoint(job: Job, step: int) -> Weights:
    """A checkpoint gets its name only once it is whole."""
    folder = job.folder.checkpoint(step)
    partial = folder.with_name(f".{folder.name}.partial")
    job.ranks.call("save", partial)
    if not partial.is_dir():
        raise RunError(f"Rank 0 saved to {partial} on its own node. Put output_dir on a file system that all share.")
    keys = [f"env.{key}" for key in job.suite.saved_keys]
    job.checkpoint.write_record(partial, {key: value for key, value in dotted(job.config).items() if key in keys})
    partial.rename(folder)
    console.say(f"Saved {folder}")
    return Weights(step, str(folder), reopen_checkpoint(folder, job.config.model, job.checkpoint.platform).sha256())
