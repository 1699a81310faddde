"""The driver's handle on the ranks. Only specs and scalars pass through it."""

import os
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import ray

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.recipe import dotted
from vla_rl.config.schema import Config
from vla_rl.rollout.trajectory import Busy, Outcome, Reaction
from vla_rl.runtime.preflight import Purpose
from vla_rl.runtime.remote import result_of, runtime_env
from vla_rl.suite import EpisodeSpec


class _RankActor:
    """Imports the rank in its own process, so that the driver never imports torch."""

    def create(self, *arguments: Any) -> None:
        from vla_rl.runtime.rank import Rank

        self._rank = Rank(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._rank, method)(*arguments)


class Ranks:
    def __init__(
        self, config: Config, purpose: Purpose, checkpoint: Checkpoint, cores_per_rank: int, scratch: Path | None
    ) -> None:
        assert config.ranks
        actor = ray.remote(_RankActor).options(
            num_cpus=1, num_gpus=int(config.device == "cuda"), runtime_env=runtime_env(_environment(config))
        )
        self._actors: list[Any] = [actor.remote() for _ in range(config.ranks)]
        self._wait([a.create.remote(i, dotted(config), cores_per_rank) for i, a in enumerate(self._actors)], "import")
        if purpose == "eval":
            store = None  # without gradients, ranks neither shard nor meet
        elif scratch:
            store = scratch / "store"  # torch's TCP store would ask DNS about loopback
        else:
            [store] = self._wait([self._actors[0].call.remote("host_store")], "start")
        self.call("start", purpose, checkpoint.folder, checkpoint.platform, store)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `Rank` on every rank."""
        return self._wait([actor.call.remote(method, *arguments) for actor in self._actors], method)

    def play(self, specs: Iterable[EpisodeSpec], react: Callable[[Outcome], Reaction | None]) -> Busy:
        """Plays `specs`, and those that `react` adds, until none is left. An episode's id decides its rank."""
        count = len(self._actors)
        to_start: list[list[EpisodeSpec]] = [[] for _ in range(count)]
        to_forget: list[list[int]] = [[] for _ in range(count)]
        unfinished = [0] * count

        def follow(reaction: Reaction) -> None:
            for spec in reaction.start:
                to_start[spec.id % count].append(spec)
                unfinished[spec.id % count] += 1
            for episode in reaction.forget:
                to_forget[episode % count].append(episode)

        self.call("begin_rollout")
        follow(Reaction(list(specs)))
        calls: dict[ray.ObjectRef, int] = {}
        while any(unfinished):
            for rank in range(count):
                if unfinished[rank] and rank not in calls.values():
                    calls[self._actors[rank].call.remote("advance", to_start[rank], to_forget[rank])] = rank
                    to_start[rank], to_forget[rank] = [], []
            [ready], _ = ray.wait(list(calls))
            rank = calls.pop(ready)
            for outcome in result_of(ready, f"Rank {rank}, in its rollout,"):
                unfinished[rank] -= 1
                follow(react(outcome) or Reaction())
        return Busy(*map(fmean, zip(*self.call("end_rollout"), strict=True)))

    def _wait(self, calls: list[ray.ObjectRef], phase: str) -> list[Any]:
        """Raises as soon as any rank fails: the others may be stuck in a collective with it."""
        results, pending = {}, calls
        while pending:
            [ready], pending = ray.wait(pending)
            results[ready] = result_of(ready, f"Rank {calls.index(ready)}, in {phase},")
        return [results[call] for call in calls]


def _environment(config: Config) -> dict[str, str]:
    environment = {}
    if "MUJOCO_GL" in os.environ:  # a named cluster's workers do not inherit ours
        environment["MUJOCO_GL"] = os.environ["MUJOCO_GL"]
    if config.ray.address is None:
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if config.deterministic:
        environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    return environment
