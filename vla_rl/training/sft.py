"""The driver's loop for fine-tuning on a suite's scripted expert."""

from vla_rl.evaluation.evaluate import evaluate
from vla_rl.runtime.job import Job
from vla_rl.suite import EpisodeSpec
from vla_rl.tracking import console
from vla_rl.training.checkpoints import save_checkpoint

_STEPS_A_REPORT = 100


def fine_tune(job: Job) -> None:
    config = job.config
    tasks = job.suite.select_tasks(config.train.tasks)
    specs = [
        EpisodeSpec(i, "train", tasks[i % len(tasks)], i // len(tasks), (config.seed, i))
        for i in range(config.sft.episodes)
    ]
    console.say(f"Recording {len(specs)} demonstrations")
    console.say(f"Recorded {sum(job.ranks.call('record_demonstrations', specs))} chunks")
    with console.progress("fine-tuning", config.sft.steps, "step") as bar:
        for done in range(0, config.sft.steps, _STEPS_A_REPORT):
            step = min(done + _STEPS_A_REPORT, config.sft.steps)
            metrics = {"step": step, "sft/loss": job.ranks.call("imitate", step - done)[0]}
            bar.update(step - done)
            if step == config.sft.steps:
                metrics |= evaluate(job, save_checkpoint(job, step))
            job.log(metrics)
