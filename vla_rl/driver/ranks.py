"""The driver's handle on the ranks. Only episode specs and scalars pass through it."""

import functools
import gc
import math
import os
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Concatenate, ParamSpec, TypeVar

from vla_rl.config.recipe import dotted, resolve
from vla_rl.config.schema import ResolvedConfig
from vla_rl.driver import blame
from vla_rl.driver.scheduler import Scheduler
from vla_rl.episode import BusySeconds, EpisodeSpec, FollowUp, Outcome
from vla_rl.errors import MachineError
from vla_rl.learner.interface import (
    UPDATING,
    PolicyCalls,
    RankSetup,
    RolloutCalls,
    RolloutResponse,
    StartingWeights,
    Store,
    TrainingCalls,
)
from vla_rl.learner.launch import make_rank
from vla_rl.machine.placement import Placement, place
from vla_rl.preflight.plan import Plan
from vla_rl.runs.folder import RunFolder
from vla_rl.runtime.cluster import Cluster
from vla_rl.runtime.stopping import StopRequest
from vla_rl.runtime.worker import Launch, Worker, worker_type
from vla_rl.utils import console
from vla_rl.utils.failures import ProcessFailed, RankLost, SimulatorBroken

P = ParamSpec("P")
R = TypeVar("R")
_TICK_SECONDS = 0.5
_RELEASE_SECONDS = 10  # for Ray to free what the last ranks held


class Ranks:
    def __init__(self, plan: Plan, cluster: Cluster, cores_per_rank: int, stop: StopRequest, folder: RunFolder) -> None:
        self._plan, self._config, self._cluster, self._cores = plan, plan.config, cluster, cores_per_rank
        self._stop, self._folder = stop, folder
        self._workers: list[Worker] = []
        self._in_call = False
        self.in_update = False  # one has begun, and the ranks may no longer hold the last finished step
        self._micro_batch = 0  # its size on the ranks, or 0 until they have reported it
        self._watched = self._release_deadline = time.monotonic()

    @property
    def mid_step(self) -> bool:
        """After an error, this says that the weights may be half updated."""
        return self._in_call or self.in_update

    def start(self, weights: StartingWeights | None) -> list[str]:
        """Returns the model of each GPU that holds the policy. Without weights, the ranks have no policy."""
        placement = self.launch(make_rank)
        if weights is None:
            return []
        ranks_per_node = math.gcd(*Counter(placement.ranks).values())
        reports = self.call(PolicyCalls.start, weights, self._open_store(), ranks_per_node)
        if reports[0].settings:
            console.say(f"Ranks: {reports[0].settings}")
        for warning in dict.fromkeys(filter(None, (report.warning for report in reports))):
            console.warn(warning)
        return [report.gpu for report in reports if report.gpu]

    def launch(self, make: Callable[[RankSetup], object]) -> Placement:
        plan, config, placement = self._plan, self._config, self._place()
        variables, gpus = _environment(config, self._cores), int(config.device == "cuda")
        for rank, node in enumerate(placement.ranks):
            setup = RankSetup(
                rank, plan.kind, dotted(config), plan.platform, plan.preprocessor, self._cores, placement.envs_of(rank)
            )
            launch = Launch(config.faults.rank_timeout, variables, node=node, cpus=1, gpus=gpus)
            self._workers.append(worker_type(config.in_process)(f"rank {rank}", functools.partial(make, setup), launch))
        return placement

    def end(self) -> None:
        self._release_deadline = time.monotonic() + _RELEASE_SECONDS
        for worker in self._workers:
            worker.stop()
        self._workers, self._micro_batch, self.in_update = [], 0, False
        if self._config.in_process:
            gc.collect()  # a model has reference cycles, and the caller may need its memory for the next job

    def call(self, method: Callable[Concatenate[Any, P], R], *arguments: P.args, **keywords: P.kwargs) -> list[R]:
        """Calls a method of `learner/interface.py` on every rank. A request to stop waits until it is done."""
        self._in_call = True
        for worker in self._workers:
            worker.send(method, *arguments, **keywords)
        results: dict[int, R] = {}
        while len(results) < len(self._workers):
            results.update(self._answers())
        self._in_call = False
        return [results[rank] for rank in sorted(results)]

    def roll_out(self, specs: Sequence[EpisodeSpec], on_outcome: Callable[[Outcome], FollowUp | None]) -> BusySeconds:
        """Runs the episodes of `specs`, and those that `on_outcome` adds, until none is left."""
        fixed = self._config.deterministic or any(spec.is_learnt_from for spec in specs)
        scheduler = Scheduler(len(self._workers), self._config.rollout.envs_per_rank, rebalance=not fixed)
        self.call(RolloutCalls.begin_rollout)
        scheduler.submit(FollowUp(specs))
        while any(scheduler.unfinished):
            self._stop.check()
            self._folder.check_in_place()
            for rank, worker in enumerate(self._workers):
                if scheduler.unfinished[rank] and worker.pending is None:
                    worker.send(RolloutCalls.advance, scheduler.request(rank))
            for rank, response in self._answers():
                self._report_faults(response)
                scheduler.acknowledge(rank, len(response.outcomes), response.given_back)
                for outcome in response.outcomes:
                    scheduler.submit(on_outcome(outcome) or FollowUp())
        return BusySeconds(*map(fmean, zip(*self.call(RolloutCalls.end_rollout), strict=True)))

    def size_micro_batch(self) -> None:
        self._micro_batch = self._micro_batch or self.call(TrainingCalls.size_micro_batch)[0]

    def note_micro_batch(self, size: int) -> None:
        """`size` is the smallest on any rank, after an optimiser step."""
        if size < self._micro_batch:
            console.warn(f"The update ran out of memory, and went on with train.micro_batch_chunks={size}.")
        self._micro_batch = size

    def _open_store(self) -> Store:
        if self._config.in_process or not self._plan.kind.learns:
            return None
        if self._cluster.scratch:
            return self._cluster.scratch / f"store-{uuid.uuid4().hex}"  # a TCP store would ask DNS about loopback
        return self.call(TrainingCalls.host_store)[0]

    def _place(self) -> Placement:
        if self._config.ray.address is None:
            return Placement([""] * self._config.ranks, [])  # all on our own node
        while True:
            try:
                return place(self._cluster.nodes(), self._config)
            except MachineError:
                if time.monotonic() > self._release_deadline:
                    raise
                time.sleep(_TICK_SECONDS)

    def _report_faults(self, response: RolloutResponse) -> None:
        for fault in response.faults:
            self._cluster.check()  # the fault may only be a result of Ray's own death
            self._folder.record_fault(fault, replaced="simulator")
            console.warn(f"{fault.headline}. It is replaced, and its episodes are run again.")

    def _answers(self) -> Iterator[tuple[int, Any]]:
        """Raises as soon as any rank fails: the others may be stuck in a collective with it."""
        try:
            for worker in self._workers[0].ready(self._workers, _TICK_SECONDS):
                yield self._workers.index(worker), worker.take()
            if time.monotonic() - self._watched >= _TICK_SECONDS:
                self._watch()
        except ProcessFailed as error:
            raise self._first_cause(error) from None

    def _watch(self) -> None:
        self._watched = time.monotonic()
        self._stop.announce()
        self._cluster.check()
        for worker in self._workers:
            worker.check_alive()
        hangs = [worker.hang() for worker in self._workers if worker.pending]
        if hangs and all(hangs):
            raise ProcessFailed(blame.hung_rank([explain() for explain in hangs if explain]))

    def _first_cause(self, error: ProcessFailed) -> ProcessFailed:
        failure = error.failure
        if collective := blame.is_collective_error(failure):
            failure = blame.dead_rank(self._workers) or failure
        self._cluster.check()
        if isinstance(error, SimulatorBroken):
            return error
        if "OutOfMemoryError" in failure.cause and failure.phase == UPDATING and self._micro_batch > 1:
            # The other ranks wait for it in a collective, so all must start again.
            size = self._micro_batch // 2
            self._config = resolve(self._config, {"train.micro_batch_chunks": size})
            return RankLost(replace(failure, advice=f"train.micro_batch_chunks={size}, which the restart uses."))
        failure = replace(failure, advice=blame.advice(failure))
        return RankLost(failure) if collective or failure.kind != "exception" else ProcessFailed(failure)


def _environment(config: ResolvedConfig, cores: int) -> dict[str, str]:
    environment = {
        "TORCHINDUCTOR_COMPILE_THREADS": str(cores),  # or each rank would start a process for every core
        "GOMP_SPINCOUNT": "10000",  # by default torch's threads spin for milliseconds, which starves a busy host
    }
    if "MUJOCO_GL" in os.environ:  # a named cluster's workers do not inherit ours
        environment["MUJOCO_GL"] = os.environ["MUJOCO_GL"]
    if config.ray.address is None:
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if config.deterministic:
        environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    return environment
