"""The rank: one process with one device, which acts, keeps what it saw, and learns from it."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
import torch
import torch.distributed as dist

from vla_rl.checkpoint import reopen_checkpoint
from vla_rl.config.memory import AUTO
from vla_rl.errors import InputError
from vla_rl.resume.manifest import RESUME, Written
from vla_rl.rollout.pool import EnvPool
from vla_rl.rollout.stream import Stream
from vla_rl.runtime import activity
from vla_rl.runtime.memory import LEARNING, MOST_LOADERS, Purpose, simulates, still_to_come
from vla_rl.runtime.player import Player
from vla_rl.suite import open_suite
from vla_rl.tracking.run_folder import RunFolder
from vla_rl.training.feed import Feed
from vla_rl.training.imitation import Imitation
from vla_rl.training.probe import probe_micro_batch
from vla_rl.training.sharding import ShardedPolicy
from vla_rl.training.shards import restore_optimizer
from vla_rl.training.update import Update

if TYPE_CHECKING:
    from vla_rl.demonstrations.base import Demonstrations
    from vla_rl.demonstrations.survey import Survey
    from vla_rl.platforms import RobotPlatform
    from vla_rl.rollout.trajectory import Busy

_COLLECTIVE_TIMEOUT = timedelta(days=7)  # the driver watches for hangs, and can tell whose they are


class Rank(Player):
    def __init__(self, index: int, settings: dict[str, Any], cores: int) -> None:
        super().__init__(index, settings, cores)
        self._feed: Any = None
        self._sharded: ShardedPolicy | None = None
        self._probed: dict[str, float] = {}

    def host_store(self) -> tuple[str, int] | None:
        """Rank 0 opens the ranks' meeting place. Left to itself, torch would listen on every interface."""
        if self._index:
            return None
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def start(
        self,
        purpose: Purpose,
        first: Path,
        latest: Path | None,
        platform: RobotPlatform,
        statistics: dict[str, Any] | None,
        store_address: Path | tuple[str, int] | None,
    ) -> None:
        config = self._config
        assert config.precision and config.ranks
        if purpose in LEARNING and config.output_dir:
            RunFolder(config.output_dir).check_shared(f"Rank {self._index}")
        activity.note("opening its device")
        device = self._claim_device()
        gpu_uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        pool = EnvPool(config, platform, self._index, gpu_uuid) if simulates(config, purpose) else None
        torch.use_deterministic_algorithms(config.deterministic)
        torch.manual_seed(config.seed)
        activity.note("importing and loading the model")
        from_scratch = purpose == "sft" and config.sft.from_scratch and not latest
        origin = reopen_checkpoint(first, config.model, platform, statistics=statistics)
        # What the run saved has been adapted already, and keeps its statistics whatever became of the data.
        adapted = config.model.model_copy(update={"adapt": False})
        policy = (reopen_checkpoint(latest, adapted, platform, origin) if latest else origin).load(from_scratch)
        if store_address is None:
            policy.place(device, config.precision)
        else:
            activity.note("meeting the other ranks")
            store = self._open_store(store_address)
            store.set_timeout(_COLLECTIVE_TIMEOUT)  # one rank may read its weights minutes after another
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=store,
                rank=self._index,
                world_size=config.ranks,
                timeout=_COLLECTIVE_TIMEOUT,
            )
            activity.note("sharding the model")
            self._sharded = ShardedPolicy(policy, device, config.precision, config.memory)
            if config.train.micro_batch_chunks == AUTO:
                activity.note("probing the micro-batch's size")
                size = probe_micro_batch(self._sharded, still_to_come(config, purpose, open_suite(config.env), origin))
                config = config.model_copy(
                    update={"train": config.train.model_copy(update={"micro_batch_chunks": size})}
                )
                self._probed = {"micro_batch_chunks": size}
            self._learner: Any = (
                Update(self._sharded, config, origin) if purpose == "train" else Imitation(self._sharded, config)
            )
            if latest:
                activity.note("loading the optimiser's state")
                on_host = config.memory.offload != "none"
                restore_optimizer(self._learner.optimizer, policy.module, latest / RESUME, on_host)
        if pool:
            self._stream = Stream(policy, pool, config)

    def begin_rollout(self) -> None:
        super().begin_rollout()
        torch.set_num_threads(max(self._cores // 2, 1))  # the envs need the rest
        if self._config.device == "cuda":
            torch.cuda.empty_cache()  # simulators draw on this card, and cannot take what the update left in the cache
        if self._sharded:
            self._sharded.gather()

    def end_rollout(self) -> Busy:
        torch.set_num_threads(max(self._cores - bool(self._feed), 1))
        return super().end_rollout()

    def update(self, minibatches: Sequence[dict[int, float]], steps_done: int) -> dict[str, float]:
        """Each minibatch gives advantages by episode id, for all ranks."""
        activity.note("updating the weights")
        kept = self._stream.trajectories
        own = [[(kept[i], gain) for i, gain in batch.items() if i in kept] for batch in minibatches]
        return self._learner(own, steps_done) | self._probed

    def open_demonstrations(self, open_data: Callable[[], Demonstrations], survey: Survey) -> None:
        assert self._sharded
        activity.note("opening the demonstrations")
        torch.set_num_threads(max(self._cores - 1, 1))  # the loaders need the rest
        loaders = self._config.sft.loaders or min(max(self._cores - 1, 1), MOST_LOADERS)
        self._feed = Feed(open_data, survey, self._config, self._sharded.policy.platform, self._index, loaders)

    def imitate(self, step: int) -> tuple[float | None, float]:
        """The loss, and the seconds spent waiting for the batch."""
        activity.note("updating the weights")
        return self._learner(step, self._feed.batch(step)), self._feed.waited

    def held_out_loss(self) -> float | None:
        activity.note("measuring the held-out loss")
        return self._learner.loss(self._feed.held_out) if self._feed and self._feed.held_out else None

    def checkpoint_bytes(self) -> int:
        assert self._sharded
        return self._sharded.checkpoint_bytes()

    def save(self, folder: Path) -> Written:
        assert self._sharded
        activity.note("saving a checkpoint")
        return self._sharded.save(folder, self._learner.optimizer)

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
