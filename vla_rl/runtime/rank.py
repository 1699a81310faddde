"""The rank: one process with one device, which acts, keeps what it saw, and learns from it."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
import torch
import torch.distributed as dist

from vla_rl.checkpoint import reopen_checkpoint
from vla_rl.config.recipe import config_from
from vla_rl.errors import InputError
from vla_rl.rollout.pool import EnvPool
from vla_rl.rollout.stream import Stream
from vla_rl.training.imitation import Imitation
from vla_rl.training.sharding import ShardedPolicy
from vla_rl.training.update import Update

if TYPE_CHECKING:
    from vla_rl.platforms import RobotPlatform
    from vla_rl.rollout.trajectory import Busy, Outcome
    from vla_rl.runtime.preflight import Purpose
    from vla_rl.suite import EpisodeSpec

_COLLECTIVE_TIMEOUT = timedelta(hours=2)  # the others wait while rank 0 writes a checkpoint


class Rank:
    def __init__(self, index: int, settings: dict[str, Any], cores: int) -> None:
        self._index = index
        self._config = config_from(settings)
        # The number of threads decides the order of sums.
        self._cores = 1 if self._config.deterministic else cores
        self._sharded: ShardedPolicy | None = None

    def host_store(self) -> tuple[str, int]:
        """Opens the ranks' meeting place. Left to itself, torch would listen on every interface."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def start(
        self, purpose: Purpose, folder: Path, platform: RobotPlatform, store_address: Path | tuple[str, int] | None
    ) -> None:
        config = self._config
        assert config.precision and config.ranks
        device = self._claim_device()
        self._pool = EnvPool(
            config, platform, str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        )
        torch.use_deterministic_algorithms(config.deterministic)
        torch.manual_seed(config.seed)
        policy = reopen_checkpoint(folder, config.model, platform).load(purpose == "sft" and config.sft.from_scratch)
        if store_address is None:
            policy.place(device, config.precision)
        else:
            store = self._open_store(store_address)
            store.set_timeout(_COLLECTIVE_TIMEOUT)  # one rank may read its weights minutes after another
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=store,
                rank=self._index,
                world_size=config.ranks,
                timeout=_COLLECTIVE_TIMEOUT,
            )
            self._sharded = ShardedPolicy(policy, device, config.precision)
            if purpose == "train":
                self._update = Update(self._sharded, config)
        self._stream = Stream(policy, self._pool, config.rollout.temperature, config.deterministic)

    def begin_rollout(self) -> None:
        torch.set_num_threads(max(self._cores // 2, 1))  # the envs need the rest
        self._stream.trajectories.clear()
        if self._sharded:
            self._sharded.gather()

    def advance(self, specs: Sequence[EpisodeSpec], forget: Sequence[int]) -> list[Outcome]:
        for episode in forget:
            del self._stream.trajectories[episode]
        return self._stream.advance(specs)

    def end_rollout(self) -> Busy:
        torch.set_num_threads(self._cores)
        return self._stream.take_busy_time()

    def update(self, minibatches: Sequence[dict[int, float]]) -> dict[str, float]:
        """Each minibatch gives advantages by episode id, for all ranks."""
        kept = self._stream.trajectories
        return self._update([[(kept[i], gain) for i, gain in batch.items() if i in kept] for batch in minibatches])

    def record_demonstrations(self, specs: Sequence[EpisodeSpec]) -> int:
        assert self._sharded
        torch.set_num_threads(self._cores)
        examples = self._pool.demonstrate(specs[self._index :: self._config.ranks])
        self._imitation = Imitation(self._sharded, self._config, examples)
        return len(examples)

    def imitate(self, steps: int) -> float:
        return self._imitation(steps)

    def save(self, folder: Path) -> None:
        assert self._sharded
        self._sharded.save(folder)

    def _open_store(self, address: Path | tuple[str, int]) -> dist.Store:
        if isinstance(address, Path):
            return dist.FileStore(str(address))
        return dist.TCPStore(*address) if self._index else self._store

    def _claim_device(self) -> torch.device:
        if self._config.device == "cpu":
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise InputError(
                f"nvidia-smi lists a GPU, but torch {torch.__version__} cannot use it. Install a build of torch for "
                "this driver's CUDA version, or set device=cpu."
            )
        torch.cuda.set_device(0)  # Ray shows each rank its own card alone
        return torch.device("cuda", 0)
