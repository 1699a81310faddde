"""A rank's env actors. They run on its node, reserve no GPU, and end with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vla_rl.config.recipe import dotted
from vla_rl.config.schema import Config
from vla_rl.platforms import Observation, RobotPlatform
from vla_rl.rollout.host import EnvHost, Order, Reply
from vla_rl.runtime.remote import result_of, runtime_env
from vla_rl.suite import GPU_UUID_VARIABLE, EpisodeSpec, open_suite


class EnvPool:
    def __init__(self, config: Config, platform: RobotPlatform, gpu_uuid: str) -> None:
        envs, most = config.rollout.envs_per_rank, config.rollout.envs_per_actor
        assert envs and most
        count = -(-envs // most)
        self.slots = [range(actor, envs, count) for actor in range(count)]  # of each actor
        environment = open_suite(config.env).actor_environment() | {GPU_UUID_VARIABLE: gpu_uuid}
        host = ray.remote(EnvHost).options(
            num_cpus=0,
            runtime_env=runtime_env(environment),
            scheduling_strategy=NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False),
        )
        self._actors: list[Any] = [host.remote(dotted(config), platform) for _ in range(count)]
        self._calls: dict[ray.ObjectRef, tuple[int, Sequence[EpisodeSpec]]] = {}
        self.busy_seconds = 0.0

    @property
    def waiting(self) -> bool:
        return bool(self._calls)

    def idle_actors(self) -> list[int]:
        return sorted(set(range(len(self._actors))) - {actor for actor, _ in self._calls.values()})

    def send(self, actor: int, orders: dict[int, Order], playing: Sequence[EpisodeSpec]) -> None:
        self._calls[self._actors[actor].serve.remote(orders)] = actor, playing

    def receive(self, timeout: float) -> dict[int, Reply]:
        """By slot, the replies of every actor that is ready once the first is."""
        calls = list(self._calls)
        ready, others = ray.wait(calls, timeout=timeout)
        if ready and others:
            ready += ray.wait(others, num_returns=len(others), timeout=0)[0]
        replies: dict[int, Reply] = {}
        for call in ready:
            _, playing = self._calls.pop(call)
            served, seconds = result_of(call, _name(playing))
            self.busy_seconds += seconds / len(self._actors)
            replies |= {
                slot: r._replace(observation=r.observation and _own(r.observation)) for slot, r in served.items()
            }
        return replies

    def demonstrate(self, specs: Sequence[EpisodeSpec]) -> list[tuple[Observation, np.ndarray]]:
        """In the order of `specs`, in fixed pieces, so that the data does not depend on the number of actors."""
        pieces = [specs[i : i + 16] for i in range(0, len(specs), 16)]
        calls = [self._actors[i % len(self._actors)].demonstrate.remote(piece) for i, piece in enumerate(pieces)]
        examples = []
        for piece in pieces:
            examples += [(_own(seen), chunk.copy()) for seen, chunk in result_of(calls.pop(0), _name(piece))]
        return examples


def _name(playing: Sequence[EpisodeSpec]) -> str:
    episodes = "; ".join(f"task {spec.task}, {spec.split} trial {spec.trial}" for spec in playing[:3])
    return f"The env actor playing {episodes}{' and others' if len(playing) > 3 else ''}"


def _own(observation: Observation) -> Observation:
    """Ray's arrays are views of its object store, which a kept trajectory would fill."""
    images, proprio, instruction = observation
    return Observation(images.copy(), None if proprio is None else proprio.copy(), instruction)
