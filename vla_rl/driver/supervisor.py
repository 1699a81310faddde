"""From a config to a finished run: plans the job, starts the ranks, and starts them again if one is lost."""

import contextlib
import functools
from dataclasses import replace

from vla_rl.config.schema import Config
from vla_rl.driver.ending import Ending, showing_tracebacks
from vla_rl.driver.job import Job
from vla_rl.driver.provenance import describe_job
from vla_rl.driver.ranks import Ranks
from vla_rl.errors import MachineError, RunError
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight.continuing import plan_run
from vla_rl.preflight.plan import Plan
from vla_rl.preflight.warnings import find_versions_and_warnings
from vla_rl.runs.claim import Claim, claim_folder, resume_point
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.loggers import open_loggers
from vla_rl.runtime.cluster import NO_CLUSTER, Cluster, joined_ray, private_ray
from vla_rl.runtime.stopping import StopRequest
from vla_rl.suite import open_suite
from vla_rl.utils import console, disk
from vla_rl.utils.failures import RankLost
from vla_rl.utils.limits import GIB
from vla_rl.utils.text import spell


def run_job(config: Config, job_type: type[Job]) -> RunFolder:
    kind, stop = job_type.kind, StopRequest(config.faults.stop_timeout)
    with stop.listening(), contextlib.ExitStack() as stack:
        address = config.ray.address
        cluster, hardware = stack.enter_context(joined_ray(address)) if address else (None, Hardware.of_this_machine())
        with showing_tracebacks(config.in_process):
            plan, wanted = plan_run(config, kind, hardware, job_type.command())

        claim = stack.enter_context(claim_folder(plan.config, wanted))
        folder, ending = claim.folder, Ending(claim, stop, has_page=kind.scores)
        plan = replace(plan, config=plan.config.model_copy(update={"output_dir": folder.path}))
        if claim.record.finished:
            console.say(f"The run in {folder.path} has already finished. For a new one, choose another output_dir.")
            ending.write_page(only_if_outdated=True)
            return folder
        stack.enter_context(ending.reporting())
        stack.enter_context(claim.timing(describe_job(plan.config)))
        stack.enter_context(showing_tracebacks(config.in_process))

        console.say(_describe(plan, claim))
        versions, warnings = find_versions_and_warnings(plan)
        for warning in plan.notices + warnings:
            console.warn(warning)
        logger = stack.enter_context(open_loggers(plan.config, folder, claim.record.id))

        cluster = cluster or stack.enter_context(own_cluster(plan, hardware))
        ranks = Ranks(plan, cluster, hardware.cores_per_rank(plan.config.ranks), stop, folder)
        if config.in_process:
            stack.callback(ranks.end)  # other ranks end with Ray
        _run_with_restarts(job_type(plan, claim, ranks, logger, stop, versions, warnings))
        disk.retry("finish the run's files", claim.finish, config.faults.disk_timeout)
        ending.write_page()  # before Ray is shut down, which may take long or fail
    return folder


def own_cluster(plan: Plan, hardware: Hardware) -> contextlib.AbstractContextManager[Cluster]:
    config = plan.config
    if config.in_process and not (plan.kind.simulates(config) and open_suite(config.env).needs_own_process):
        return contextlib.nullcontext(NO_CLUSTER)
    return private_ray(max(hardware.cores, config.ranks), config.ranks if config.device == "cuda" else 0)


def _run_with_restarts(job: Job) -> None:
    folder, most = job.folder, job.config.faults.restarts
    started, in_a_row, reached, lost = False, 0, None, None
    while True:
        try:
            job.start_ranks()
            started = True
            return job.run()
        except MachineError as error:
            if lost is None and started and (folder.has_results() or folder.recordings.exists()):
                raise RunError(str(error)) from None  # such as a full disk: the command itself was right
            if lost is None:
                raise
            raise RankLost(replace(lost, advice=f"The ranks could not be started again. {error}")) from None
        except RankLost as error:
            lost, kept = error.failure, job.saved_work()
            in_a_row, reached = (in_a_row + 1 if kept == reached else 1), kept
            # Ranks that never started would fail again, and the user should be told now.
            if not started or job.stop.signal or most == 0:
                raise
            if in_a_row > most:
                advice = f"{lost.advice} The ranks were restarted {most} times without progress (faults.restarts)."
                raise RankLost(replace(lost, advice=advice)) from None
            folder.record_fault(lost, replaced="ranks")
            console.warn(f"{lost}\nThe ranks are started again ({in_a_row} of at most {most} times in a row).")
        job.ranks.end()
        job.resumed, job.restarts = resume_point(folder), job.restarts + 1
        rewind = functools.partial(folder.rewind, job.resumed.step if job.resumed else 0)
        disk.retry("bring the run's logs up to date", rewind, job.config.faults.disk_timeout)


def _describe(plan: Plan, claim: Claim) -> str:
    config = plan.config
    continued = f", continued from step {claim.resumed.step if claim.resumed else 0}" if claim.continued else ""
    suite = f"Suite: {config.env.suite}, at most {spell(config.env.max_steps)} actions per episode\n"
    return (
        f"{suite if plan.kind.simulates(config) else ''}"
        f"Workers: ranks={config.ranks} device={config.device} precision={config.precision} "
        f"envs_per_rank={config.rollout.envs_per_rank}, in at most about {plan.host_memory / GIB:.1f} GiB of memory\n"
        f"Output: {config.output_dir}{continued}"
    )
