"""The rank: one process with one device, which acts, keeps what it saw, and learns from it."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
import torch
import torch.distributed as dist

from vla_rl.checkpoints.opening import reopen_checkpoint
from vla_rl.checkpoints.shards import restore_optimizer
from vla_rl.config.memory import AUTO
from vla_rl.errors import InputError
from vla_rl.learner.compiling import CompiledBlocks
from vla_rl.learner.emulation import Float32Products, cpu_has_bf16
from vla_rl.learner.feed import Feed
from vla_rl.learner.fsdp import COLLECTIVE_TIMEOUT
from vla_rl.learner.imitation import Imitation
from vla_rl.learner.interface import UPDATING, UpdateProgress
from vla_rl.learner.micro_batch_size import probe_micro_batch
from vla_rl.learner.rollout.loop import RolloutLoop
from vla_rl.learner.rollout.pool import EnvPool
from vla_rl.learner.rollout.worker import RolloutWorker, Started
from vla_rl.learner.sharding import ShardedPolicy, is_large
from vla_rl.learner.tuning import agree_on_sharding, free_memory, should_compile
from vla_rl.learner.update import Update
from vla_rl.preflight.fitting import spell, with_changes
from vla_rl.preflight.memory import LEARNING, MOST_LOADERS, Purpose, simulates, still_to_come
from vla_rl.runs.folder import RunFolder
from vla_rl.storage.manifest import RESUME, Written
from vla_rl.suite import open_suite
from vla_rl.utils import activity

if TYPE_CHECKING:
    from vla_rl.checkpoint import Checkpoint
    from vla_rl.demonstrations.base import Demonstrations
    from vla_rl.demonstrations.statistics import DatasetStatistics
    from vla_rl.episode import Busy
    from vla_rl.platforms import RobotPlatform
    from vla_rl.policy import Policy
    from vla_rl.runs.retention import CheckpointBytes


class Rank(RolloutWorker):
    def __init__(self, index: int, settings: dict[str, Any], cores: int) -> None:
        super().__init__(index, settings, cores)
        self._feed: Any = None
        self._sharded: ShardedPolicy | None = None
        self._blocks: CompiledBlocks | None = None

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
        ranks_per_node: int,
    ) -> Started:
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
        needs_start = not latest or config.model.lora_rank or (purpose == "train" and config.algorithm.kl_coef)
        origin = reopen_checkpoint(first, config.model, platform, statistics=statistics) if needs_start else None
        # What the run saved has been adapted already, and keeps its statistics whatever became of the data.
        adapted = config.model.model_copy(update={"adapt": False, "base_path": None})
        current = reopen_checkpoint(latest, adapted, platform, origin) if latest else origin
        assert current
        policy, origin = current.load(from_scratch), origin or current
        if device.type == "cpu" and config.precision == "bf16" and is_large(policy) and not cpu_has_bf16():
            Float32Products().__enter__()  # for the life of the process
        blocks = CompiledBlocks(policy) if should_compile(config, purpose, policy) else None
        if blocks:
            self._use_threads(self._cores if device.type == "cpu" else self._cores // 2)
        chosen: dict[str, Any] = {}
        if store_address is None:
            policy.place(device, config.precision)
        else:
            free = free_memory(device, config.deterministic)
            self._meet_the_others(store_address, device)
            chosen = agree_on_sharding(config, purpose, origin, device, free, ranks_per_node)
            self._config = config = with_changes(config, chosen)
            self._start_learner(policy, device, purpose, origin, latest)
        why_eager = blocks and self._compile(blocks, purpose)
        if pool:
            self._stream = RolloutLoop(policy, pool, config)
        return Started(
            spell(chosen | ({"compile": blocks.enabled} if blocks else {})),
            f"torch.compile is off, and the model runs eagerly: {why_eager}." if why_eager else None,
        )

    def _meet_the_others(self, store_address: Path | tuple[str, int], device: torch.device) -> None:
        activity.note("meeting the other ranks")
        assert self._config.ranks
        store = self._open_store(store_address)
        store.set_timeout(COLLECTIVE_TIMEOUT)  # one rank may read its weights minutes after another
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=self._index, world_size=self._config.ranks, timeout=COLLECTIVE_TIMEOUT
        )

    def _start_learner(
        self, policy: Policy, device: torch.device, purpose: Purpose, origin: Checkpoint, latest: Path | None
    ) -> None:
        config = self._config
        assert config.precision
        activity.note("sharding the model")
        self._sharded = ShardedPolicy(policy, device, config.precision, config.memory)
        self._learner: Any = (
            Update(self._sharded, config, origin, on_policy=True)
            if purpose == "train"
            else Imitation(self._sharded, config)
        )
        if latest:
            activity.note("loading the optimiser's state")
            on_host = config.memory.offload != "none"
            restore_optimizer(self._learner.optimizer, policy.module, latest / RESUME, on_host)
        self._reserved = still_to_come(config, purpose, open_suite(config.env), origin, has_adam=latest is not None)

    def _compile(self, blocks: CompiledBlocks, purpose: Purpose) -> str | None:
        """Why this rank's blocks stay eager, if they do. Ranks that learn together follow any that has a reason."""
        activity.note("compiling the model")
        if self._sharded:
            self._sharded.gather()
        why_eager = blocks.warm_up(learns=purpose in LEARNING, must_be_faster=self._config.compile == "auto")
        if self._sharded:
            blocks.enabled = bool(self._sharded.reduce([blocks.enabled], dist.ReduceOp.MIN)[0])
        self._blocks = blocks
        return why_eager

    def size_micro_batch(self) -> int:
        assert self._sharded
        if self._learner.micro_batches.size == AUTO:
            activity.note("probing the micro-batch's size")
            self._learner.micro_batches.size = probe_micro_batch(self._sharded, self._reserved)
        return self._learner.micro_batches.size

    def begin_rollout(self) -> None:
        super().begin_rollout()
        self._use_threads(self._cores // 2)  # the envs need the rest
        if self._config.device == "cuda":
            torch.cuda.empty_cache()  # simulators draw on this card, and cannot take what the update left in the cache
        if self._sharded:
            self._sharded.gather()

    def end_rollout(self) -> Busy:
        self._use_threads(self._cores - bool(self._feed))
        return super().end_rollout()

    def begin_update(self, minibatches: Sequence[dict[int, float]], steps_done: int) -> None:
        activity.note(UPDATING)
        kept = self._stream.trajectories
        own = [[(kept[i], gain) for i, gain in batch.items() if i in kept] for batch in minibatches]
        self._update = self._learner.run(own, steps_done)

    def continue_update(self, passes: int) -> UpdateProgress:
        assert self._sharded
        try:
            for _ in range(passes):
                progress = next(self._update)
        except StopIteration as end:
            [size] = self._sharded.reduce([self._learner.micro_batches.size], dist.ReduceOp.MIN)
            metrics = end.value | {"micro_batch_chunks": int(size)}
            if self._blocks and self._blocks.enabled:
                metrics["eager_calls"] = self._blocks.eager_calls
            return UpdateProgress(1.0, True, metrics)
        return progress

    def drop_update(self) -> None:
        self._update.close()

    def open_demonstrations(self, open_data: Callable[[], Demonstrations], dataset: DatasetStatistics) -> None:
        assert self._sharded
        activity.note("opening the demonstrations")
        self._use_threads(self._cores - 1)  # the loaders need the rest
        loaders = self._config.sft.loaders or min(max(self._cores - 1, 1), MOST_LOADERS)
        self._feed = Feed(open_data, dataset, self._config, self._sharded.policy.platform, self._index, loaders)

    def imitate(self, step: int) -> tuple[float | None, float, int]:
        """The loss, the seconds spent waiting for the batch, and the micro-batch's size afterwards."""
        activity.note(UPDATING)
        return self._learner(step, self._feed.batch(step)), self._feed.waited, self._learner.micro_batches.size

    def held_out_loss(self) -> float | None:
        activity.note("measuring the held-out loss")
        return self._learner.loss(self._feed.held_out) if self._feed and self._feed.held_out else None

    def checkpoint_bytes(self) -> CheckpointBytes:
        assert self._sharded
        return self._sharded.checkpoint_bytes()

    def save(self, folder: Path) -> Written:
        assert self._sharded
        activity.note("saving a checkpoint")
        return self._sharded.save(folder, self._learner.optimizer)

    def _use_threads(self, count: int) -> None:
        """A compiled graph holds for one number of threads, so that stays as it was in the warm-up."""
        if not (self._blocks and self._blocks.enabled):
            torch.set_num_threads(max(count, 1))

    def _open_store(self, address: Path | tuple[str, int]) -> dist.Store:
        if isinstance(address, Path):
            return dist.FileStore(str(address))
        return dist.TCPStore(*address) if self._index else self._store

    def _claim_device(self) -> torch.device:
        if self._config.device == "cpu":
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise InputError(
                f"nvidia-smi lists a GPU, but torch {torch.__version__} cannot use it. Install the build for this "
                "driver with `python -m vla_rl.machine.torch_build auto`, or set device=cpu."
            )
        torch.cuda.set_device(0)  # Ray shows each rank its own card alone
        # cuDNN's attention plans each new shape for some tenths of a second, and attention is 2% of the work.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return torch.device("cuda", 0)
