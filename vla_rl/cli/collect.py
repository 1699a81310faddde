"""Record episodes of a policy, or of the suite's scripted expert, as a LeRobot data set in output_dir."""

from argparse import Namespace

from vla_rl.cli.common import add_dry_run, dry_run
from vla_rl.config.recipe import load_config
from vla_rl.demonstrations.recordings import read_rate, read_recording
from vla_rl.driver.job import Job
from vla_rl.driver.recording import record
from vla_rl.driver.supervisor import run_job
from vla_rl.utils import console, disk

add_options = add_dry_run


def run(arguments: Namespace) -> None:
    config = load_config(arguments.recipe, arguments.overrides)
    if arguments.dry_run:
        return dry_run(config, "collect")
    folder = run_job(config, "collect", _collect)
    console.say(f"To learn from these episodes, give `vla-rl sft` demos.path={folder.path}")


def _collect(job: Job) -> None:
    from vla_rl.demonstrations.lerobot_writer import write_lerobot

    settings, folder = job.config.collect, job.folder.path
    if not job.has_logged(0):
        by_expert, failures_too = settings.source == "expert", settings.keep == "all"
        recordings = record(job, settings.episodes, by_expert, settings.temperature, failures_too)

        def write() -> None:
            write_lerobot(
                folder,
                map(read_recording, recordings),
                job.checkpoint.platform,
                read_rate(recordings[0]),
                settings.video,
            )

        disk.insist("write the data set", write, job.config.faults.disk_timeout)
        successes = [row["success"] for row in job.folder.recorded.rows]
        job.log({"step": 0, "collect/episodes": len(successes), "collect/successes": sum(successes)})
