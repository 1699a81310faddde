"""The driver's handle on the ranks. Only specs and scalars pass through it."""

import math
import os
import re
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.recipe import changed, dotted
from vla_rl.config.schema import Config
from vla_rl.driver.scheduler import Scheduler
from vla_rl.episode import Busy, EpisodeSpec, Outcome, Reaction
from vla_rl.errors import MachineError
from vla_rl.learner.interface import UPDATING, UpdateProgress
from vla_rl.learner.rollout.worker import RolloutWorker
from vla_rl.machine.placement import Placement, place
from vla_rl.preflight.expert import ScriptedExpert
from vla_rl.preflight.memory import LEARNING, Purpose
from vla_rl.runtime.cluster import Cluster
from vla_rl.runtime.stopping import StopRequest
from vla_rl.runtime.worker import Worker, on_node, ready
from vla_rl.runtime.worker_env import ENV_NODES_VARIABLE, runtime_env
from vla_rl.utils import activity, console
from vla_rl.utils.failures import Failure, ProcessFailed, RankLost, SimulatorBroken
from vla_rl.utils.importing import without_collecting

_TICK_SECONDS = 0.5
_ECHO_SECONDS = 3  # a rank's peers may hear of its death before we do
_ROOM_SECONDS = 10  # for Ray to free what the last ranks held
_COLLECTIVE_ERROR = re.compile(r"gloo|NCCL|Dist(Backend|Network|Store)Error")
_LESS_MEMORY = "lower train.micro_batch_chunks (for the update) or rollout.envs_per_rank (for rollouts)"


class Ranks:
    def __init__(
        self,
        config: Config,
        cluster: Cluster,
        cores_per_rank: int,
        stop: StopRequest,
        on_env_fault: Callable[[Failure], None],
        check_folder: Callable[[], None] = lambda: None,
    ) -> None:
        self._config, self._cluster, self._cores = config, cluster, cores_per_rank
        self._stop, self._on_env_fault, self._check_folder = stop, on_env_fault, check_folder
        self._workers: list[Worker] = []
        self._in_call = self._in_update = False
        self._micro_batch = 0  # its size on the ranks, or 0 until they have told
        self._watched = self._room_deadline = time.monotonic()

    @property
    def mid_step(self) -> bool:
        """After an error, this says that the weights may be half updated."""
        return self._in_call or self._in_update

    def start(self, purpose: Purpose, first: Checkpoint, latest: Path | None) -> None:
        """The run began from `first`. It goes on from `latest`, if it has saved a checkpoint."""
        if isinstance(first, ScriptedExpert):
            self.launch(RolloutWorker)
            self.call("start_without_policy", first.platform)
            return
        placement = self.launch(_make_rank)
        if purpose not in LEARNING:
            store = None  # without gradients, ranks neither shard nor meet
        elif self._cluster.scratch:
            store = self._cluster.scratch / f"store-{uuid.uuid4().hex}"  # a TCP store would ask DNS about loopback
        else:
            store = self.call("host_store")[0]
        ranks_per_node = math.gcd(*Counter(placement.ranks).values())
        arguments = (purpose, first.folder, latest, first.platform, first.new_statistics, store, ranks_per_node)
        reports = self.call("start", *arguments)
        if reports[0].settings:
            console.say(f"Ranks: {reports[0].settings}")
        for warning in dict.fromkeys(filter(None, (report.warning for report in reports))):
            console.warn(warning)
        if purpose == "sft":
            self._size_micro_batch()

    def launch(self, make: Callable[[int, dict[str, Any], int], Any]) -> Placement:
        config, placement = self._config, self._place()
        for rank, node in enumerate(placement.ranks):
            variables = _environment(config, self._cores) | {ENV_NODES_VARIABLE: " ".join(placement.envs_of(rank))}
            resources = {"num_cpus": 1, "num_gpus": int(config.device == "cuda"), **on_node(node)}
            arguments, timeout = (rank, dotted(config), self._cores), config.faults.rank_timeout
            self._workers.append(
                Worker(f"rank {rank}", make, arguments, timeout, runtime_env=runtime_env(variables), **resources)
            )
        return placement

    def end(self) -> None:
        self._room_deadline = time.monotonic() + _ROOM_SECONDS
        for worker in self._workers:
            worker.stop()
        self._workers, self._micro_batch, self._in_update = [], 0, False

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `Rank` on every rank. A request to stop waits until it is done."""
        self._in_call = True
        for worker in self._workers:
            worker.send(method, *arguments)
        results: dict[int, Any] = {}
        while len(results) < len(self._workers):
            results.update(self._answers())
        self._in_call = False
        return [results[rank] for rank in sorted(results)]

    def play(self, specs: Sequence[EpisodeSpec], react: Callable[[Outcome], Reaction | None]) -> Busy:
        """Plays `specs`, and those that `react` adds, until none is left."""
        assert self._config.rollout.envs_per_rank
        fixed = self._config.deterministic or any(spec.is_learnt_from for spec in specs)
        scheduler = Scheduler(len(self._workers), self._config.rollout.envs_per_rank, rebalance=not fixed)
        self.call("begin_rollout")
        scheduler.follow(Reaction(specs))
        while any(scheduler.unfinished):
            self._stop.check()
            self._check_folder()
            for rank, worker in enumerate(self._workers):
                if scheduler.unfinished[rank] and worker.pending is None:
                    worker.send("advance", scheduler.request(rank))
            for rank, response in self._answers():
                self._report(response.faults)
                scheduler.hear(rank, len(response.outcomes), response.given_back)
                for outcome in response.outcomes:
                    scheduler.follow(react(outcome) or Reaction())
        return Busy(*map(fmean, zip(*self.call("end_rollout"), strict=True)))

    def begin_update(self, minibatches: Sequence[dict[int, float]], steps_done: int) -> None:
        """Each minibatch gives advantages by episode id, for all ranks."""
        self._size_micro_batch()  # not before now, so that the renderers have taken their memory
        self._in_update = True
        self.call("begin_update", minibatches, steps_done)

    def continue_update(self, passes: int) -> UpdateProgress:
        progress = self.call("continue_update", passes)[0]
        if progress.metrics is not None:
            self._in_update = False
            self._note_micro_batch(int(progress.metrics["micro_batch_chunks"]))
        return progress

    def drop_update(self, progress: UpdateProgress) -> None:
        self.call("drop_update")
        self._in_update = progress.weights_changed

    def imitate(self, step: int) -> tuple[float | None, float]:
        """One step of `sft`: its loss, and the longest that a rank waited for its batch."""
        losses, waits, sizes = zip(*self.call("imitate", step), strict=True)
        self._note_micro_batch(min(sizes))
        return losses[0], max(waits)

    def _size_micro_batch(self) -> None:
        self._micro_batch = self._micro_batch or self.call("size_micro_batch")[0]

    def _note_micro_batch(self, size: int) -> None:
        if size < self._micro_batch:
            console.warn(f"The update ran out of memory, and went on with train.micro_batch_chunks={size}.")
        self._micro_batch = size

    def _place(self) -> Placement:
        assert self._config.ranks
        if self._cluster.scratch:
            return Placement([""] * self._config.ranks, [])  # all on our own node
        while True:
            try:
                return place(self._cluster.nodes(), self._config)
            except MachineError:
                if time.monotonic() > self._room_deadline:
                    raise
                time.sleep(_TICK_SECONDS)

    def _report(self, faults: Iterable[Failure]) -> None:
        for fault in faults:
            self._cluster.check()  # it may be an echo of Ray's own death
            self._on_env_fault(fault)

    def _answers(self) -> Iterator[tuple[int, Any]]:
        """Raises as soon as any rank fails: the others may be stuck in a collective with it."""
        try:
            for worker in ready(self._workers, _TICK_SECONDS):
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
        busy = [worker for worker in self._workers if worker.pending]
        if busy and all([worker.is_silent() for worker in busy]):  # noqa: C419  (each keeps its own clock)
            raise ProcessFailed(_blame_for_hang([worker.explain_silence() for worker in busy]))

    def _first_cause(self, error: ProcessFailed) -> ProcessFailed:
        failure = error.failure
        collective = failure.kind == "exception" and _COLLECTIVE_ERROR.search(failure.cause)
        if collective:
            failure = self._dead_peer() or failure
        self._cluster.check()
        if isinstance(error, SimulatorBroken):
            return error
        if "OutOfMemoryError" in failure.cause and failure.phase == UPDATING and self._micro_batch > 1:
            # The other ranks wait for it in a collective, so all must start again.
            size = self._micro_batch // 2
            self._config = changed(self._config, {"train.micro_batch_chunks": size})
            return RankLost(replace(failure, advice=f"train.micro_batch_chunks={size}, which a restart takes."))
        failure = replace(failure, advice=_advice(failure))
        return RankLost(failure) if collective or failure.kind != "exception" else ProcessFailed(failure)

    def _dead_peer(self) -> Failure | None:
        deadline = time.monotonic() + _ECHO_SECONDS
        while time.monotonic() < deadline:
            answered = ready(self._workers, 0)
            for worker in self._workers:
                try:
                    worker.take() if worker in answered else worker.check_alive()
                except ProcessFailed as error:
                    if error.failure.kind == "death":
                        return error.failure
            time.sleep(0.05)
        return None


def _make_rank(index: int, settings: dict[str, Any], cores: int) -> Any:
    """Runs in the rank's process, so that the driver never imports torch."""
    activity.note("importing torch")
    with without_collecting():
        import torch

        if settings["device"] == "cpu":
            # Libraries ask this as they are imported, and some drivers abort a process that has no card.
            torch.cuda.is_available = lambda: False
        from vla_rl.learner.rank import Rank

    return Rank(index, settings, cores)


def _blame_for_hang(hangs: list[Failure]) -> Failure:
    """The rank that is not waiting for the others. On a GPU that is a guess, so their places are given too."""
    places = {hang.process: "".join(re.findall(r'File ".*', hang.log)[:1]) for hang in hangs}
    counts = Counter(places.values())

    def innocence(hang: Failure) -> tuple[bool, bool, int]:
        place = places[hang.process]
        return "no progress" in hang.cause, bool(re.search(r"torch/distributed|/sharding\.py", place)), counts[place]

    blamed = min(hangs, key=innocence)
    others = {place: name for name, place in places.items() if place and name != blamed.process}
    lines = [blamed.log, *(f"Meanwhile, {name}: {place}" for place, name in list(others.items())[:3])]
    return replace(blamed, log="\n".join(filter(None, lines)))


def _advice(failure: Failure) -> str:
    if re.search(r"OutOfMemory|MemoryError|allocate memory|SIGKILL|out of memory", failure.cause):
        return f"If memory ran out, {_LESS_MEMORY}. `vla-rl doctor RECIPE` shows what is free, and who holds the rest."
    if failure.kind == "hang":
        return "If it is only slow, raise faults.rank_timeout. `vla-rl doctor` tries the collectives."
    if failure.cause.startswith("gave up"):
        return ""  # our own message has it
    return "`vla-rl doctor RECIPE` tries each library in a process of its own. See docs/troubleshooting.md."


def _environment(config: Config, cores: int) -> dict[str, str]:
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(cores)}  # or each rank would start a process for every core
    if "MUJOCO_GL" in os.environ:  # a named cluster's workers do not inherit ours
        environment["MUJOCO_GL"] = os.environ["MUJOCO_GL"]
    if config.ray.address is None:
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if config.deterministic:
        environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    return environment
