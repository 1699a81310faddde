"""From a config to a finished run: starts the ranks, starts them again if one is lost, and reports the end."""

import contextlib
import functools
import os
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from vla_rl.config.files import write_whole
from vla_rl.config.schema import Config
from vla_rl.driver.job import Job
from vla_rl.errors import InputError, MachineError, RunError, Stopped
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight.continuing import plan_run
from vla_rl.preflight.memory import Purpose, simulates
from vla_rl.preflight.plan import find_versions_and_warnings
from vla_rl.runs.claim import Claim, claim_folder, resume_point
from vla_rl.runs.folder import PAGE, RECORD, REPORT, RunFolder
from vla_rl.runs.loggers import never_fatal, open_loggers
from vla_rl.runs.retention import last_good_step
from vla_rl.runtime.cluster import joined_ray, private_ray
from vla_rl.runtime.postmortem import excerpt
from vla_rl.runtime.stopping import StopRequest
from vla_rl.suite import open_suite
from vla_rl.utils import console, disk
from vla_rl.utils.failures import Failure, ProcessFailed, RankLost, without_secrets
from vla_rl.utils.limits import GIB


def run_job(config: Config, purpose: Purpose, work: Callable[[Job], None], flags: str = "") -> RunFolder:
    """`work` goes on from `job.resumed`, and is called again after each restart. `flags` set its results apart."""
    stop = StopRequest(config.faults.stop_timeout)
    with stop.listening(), _stopped_by(stop), contextlib.ExitStack() as stack:
        address = config.ray.address
        cluster, hardware = stack.enter_context(joined_ray(address)) if address else (None, Hardware.of_this_machine())
        plan, wanted = plan_run(config, purpose, hardware, f"{purpose} {flags}".strip())
        config, checkpoint, suite = plan.config, plan.checkpoint, open_suite(plan.config.env)
        assert checkpoint and config.ranks
        ranks = config.ranks
        claim = stack.enter_context(claim_folder(config, wanted))
        folder, config = claim.folder, config.model_copy(update={"output_dir": claim.folder.path})
        if claim.record.finished:
            console.say(f"The run in {folder.path} has already finished. For a new one, choose another output_dir.")
            if purpose != "collect" and not _has_final_page(folder):
                _write_page(folder, stop)
            return folder
        resumed = claim.resumed
        stack.enter_context(_reporting(claim, stop, with_page=purpose != "collect"))
        console.say(_describe(config, purpose, claim, plan.host_memory))
        versions, warnings = find_versions_and_warnings(config, purpose, suite, checkpoint)
        for warning in plan.notices + warnings:
            console.warn(warning)

        logger = stack.enter_context(open_loggers(config, folder, claim.record.id))
        gpus = ranks if config.device == "cuda" else 0
        cluster = cluster or stack.enter_context(private_ray(max(hardware.cores, ranks), gpus))
        from vla_rl.driver.ranks import Ranks  # imports Ray, which has to be set up first

        def on_env_fault(failure: Failure) -> None:
            _record(folder, failure, "simulator")
            console.warn(f"{failure.headline}. It is replaced, and its episodes are played again.")

        def log(metrics: dict[str, Any]) -> None:
            folder.follow()
            claim.note_checkpoint()
            logger(metrics)

        handle = Ranks(config, cluster, hardware.cores_per_rank(ranks), stop, on_env_fault, folder.check_in_place)
        job = Job(config, suite, checkpoint, wanted.start_sha256, folder, handle, log, warnings, versions, stop)
        job = replace(
            job, dataset=plan.dataset, resumed=resumed, from_scratch=purpose == "sft" and config.sft.from_scratch
        )
        _work_through_lost_ranks(job, purpose, work)
        disk.insist("finish the run's files", claim.finish, config.faults.disk_timeout)
        if purpose != "collect":
            _write_page(folder, stop)  # before Ray is shut down, which may take long or fail
    return folder


def _work_through_lost_ranks(job: Job, purpose: Purpose, work: Callable[[Job], None]) -> None:
    folder, most = job.folder, job.config.faults.restarts
    started, in_a_row, reached, lost = False, 0, None, None
    while True:
        try:
            job.ranks.start(purpose, job.checkpoint, folder.checkpoint(job.resumed.step) if job.resumed else None)
            started = True
            return work(job)
        except MachineError as error:
            if lost is None and started and (folder.has_results() or folder.recordings.exists()):
                raise RunError(str(error)) from None  # such as a full disk: the command itself was right
            if lost is None:
                raise
            raise RankLost(replace(lost, advice=f"The ranks could not be started again. {error}")) from None
        except RankLost as error:
            lost = error.failure
            kept = (
                len(folder.episodes.rows)
                if purpose == "eval"
                else (folder.checkpoints()[-1:], len(folder.recorded.rows))
            )
            in_a_row, reached = (in_a_row + 1 if kept == reached else 1), kept
            # What has never started will not start the next time either, and the user should hear of it now.
            if not started or job.stop.signal or most == 0:
                raise
            if in_a_row > most:
                advice = f"{lost.advice} The ranks were restarted {most} times from one place (faults.restarts)."
                raise RankLost(replace(lost, advice=advice)) from None
            _record(folder, lost, "ranks")
            console.warn(f"{lost}\nThe ranks are started again ({in_a_row} of at most {most} times in a row).")
        job.ranks.end()
        job = replace(job, resumed=resume_point(folder), restarts=job.restarts + 1)
        rewind = functools.partial(folder.rewind, job.resumed.step if job.resumed else 0)
        disk.insist("bring the run's logs up to date", rewind, job.config.faults.disk_timeout)


def _has_final_page(folder: RunFolder) -> bool:
    page = folder.path / PAGE
    return page.is_file() and page.stat().st_mtime >= (folder.path / RECORD).stat().st_mtime


def _write_page(folder: RunFolder, stop: StopRequest) -> None:
    if folder.metrics.rows and not stop.forced:
        with never_fatal("Writing report.html"):
            from vla_rl.reports.report import write_report

            write_report([folder.path], folder.path / PAGE)


def _record(folder: RunFolder, failure: Failure, replaced: str | None) -> None:
    step = folder.metrics.rows[-1]["step"] if folder.metrics.rows else 0
    folder.faults.append({"step": step, "time": time.time(), "replaced": replaced, **failure.as_row()})


@contextlib.contextmanager
def _stopped_by(stop: StopRequest) -> Iterator[None]:
    """Before there is a run to speak of."""
    try:
        yield
    except KeyboardInterrupt:
        if stop.signal is None:
            raise
        raise Stopped(f"Stopped by {stop.signal.name}.", stop.signal) from None


@contextlib.contextmanager
def _reporting(claim: Claim, stop: StopRequest, with_page: bool) -> Iterator[None]:
    """Whatever ends the run, the user is told why, and what is kept. The folder gets the same report.

    A continued run that is refused before it has done anything stays as it was. So does a finished one.
    """
    folder = claim.folder
    try:
        yield
    except KeyboardInterrupt:
        if not claim.undo(only_if_finished=True) and with_page:
            _write_page(folder, stop)
        if stop.signal is None:
            raise
        late = ", without waiting for a save (faults.stop_timeout)" if stop.forced else ""
        raise Stopped(f"Stopped by {stop.signal.name}{late}. {_what_is_kept(folder)}", stop.signal) from None
    except Exception as raised:
        folder.follow()
        error = raised if isinstance(raised, InputError | RunError) else ProcessFailed(_driver_failure(raised))
        text = without_secrets(f"{error}\n{_what_is_kept(folder)}".rstrip())
        if folder.path.exists() and not claim.undo(only_if_finished=not isinstance(error, InputError)):
            if isinstance(error, ProcessFailed):
                _record(folder, error.failure, None)
            with contextlib.suppress(OSError):
                write_whole(folder.path / REPORT, text + "\n")
                text += f"\nThis report is in {folder.path / REPORT}."
            if with_page:
                _write_page(folder, stop)
        raise (InputError if isinstance(error, InputError) else RunError)(text) from None


def _driver_failure(error: Exception) -> Failure:
    log = excerpt("".join(traceback.format_exception(error)))
    cause, advice = f"raised {error!r}", "If no plugin of yours is in these lines, please report it as a bug."
    return Failure(
        "the driver", "exception", cause, "running the job", socket.gethostname(), os.getpid(), None, log, advice
    )


def _what_is_kept(folder: RunFolder) -> str:
    command = f"With output_dir={folder.path}, the same command" if folder.moved_from else "The same command"
    if steps := folder.saved_steps():
        good = last_good_step(folder.metrics.rows, steps)
        kept = f"{command} continues from {folder.checkpoint(steps[-1])}."
        if good and good != steps[-1] and folder.metrics.rows[-1].get("rollout/success_rate") == 0:
            kept += f" The last checkpoint that was seen to succeed is {folder.checkpoint(good)}."
        return kept
    if not folder.path.exists():
        return ""
    if recorded := folder.recorded.rows:
        return f"{command} continues the run, with the {len(recorded)} episodes that it has recorded."
    if played := [row for row in folder.episodes.rows if row["step"] == 0]:
        return f"{command} continues the run, with the {len(played)} evaluation episodes that it has played."
    return "No step had been saved."


def _describe(config: Config, purpose: Purpose, claim: Claim, memory: int) -> str:
    continued = f", continued from step {claim.resumed.step if claim.resumed else 0}" if claim.continued else ""
    suite = f"Suite: {config.env.suite}, at most {config.env.max_steps} actions per episode\n"
    return (
        f"{suite if simulates(config, purpose) else ''}"
        f"Workers: ranks={config.ranks} device={config.device} precision={config.precision} "
        f"envs_per_rank={config.rollout.envs_per_rank}, in at most about {memory / GIB:.1f} GiB of memory\n"
        f"Output: {config.output_dir}{continued}"
    )
