"""The driver's loop for fine-tuning on a suite's scripted expert."""

from statistics import fmean
from typing import Any

from pydantic import BaseModel

from vla_rl.evaluation.evaluate import evaluate
from vla_rl.runtime.job import Job
from vla_rl.suite import EpisodeSpec
from vla_rl.tracking import console
from vla_rl.training.checkpoints import Saver

_STEPS_A_REPORT = 100


class Progress(BaseModel):
    step: int = 0
    losses: list[float] = []  # of the steps since the last report


def fine_tune(job: Job) -> None:
    config = job.config
    progress = Progress.model_validate(job.resumed.progress) if job.resumed else Progress()
    saver = Saver(job, every=0)
    if progress.step < config.sft.steps:
        _record(job)
    with saver.saving_on_the_way_out(), console.progress("fine-tuning", config.sft.steps, "step", progress.step) as bar:
        while progress.step < config.sft.steps:
            if progress.step and progress.step % _STEPS_A_REPORT == 0:
                job.log(_row(progress))
                progress.losses.clear()
            job.stop.check()
            loss = job.ranks.call("imitate", progress.step)[0]
            progress.step += 1
            progress.losses += [] if loss is None else [loss]
            saver.step_done(progress.step, progress.model_dump(), last=progress.step == config.sft.steps)
            bar.update()
        evaluate(job, saver.weights(), _row(progress))


def _record(job: Job) -> None:
    config = job.config
    tasks = job.suite.select_tasks(config.train.tasks)
    specs = [
        EpisodeSpec(i, "train", tasks[i % len(tasks)], i // len(tasks), (config.seed, i))
        for i in range(config.sft.episodes)
    ]
    console.say(f"Recording {len(specs)} demonstrations")
    console.say(f"Recorded {job.ranks.record_demonstrations(specs)} chunks")


def _row(progress: Progress) -> dict[str, Any]:
    return {"step": progress.step, **({"sft/loss": fmean(progress.losses)} if progress.losses else {})}
