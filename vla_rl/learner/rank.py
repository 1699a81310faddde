"""A rank: one process with one device, which loads the policy and rolls it out. `training_rank.py` adds learning."""

from pathlib import Path

import torch

from vla_rl.checkpoint import Checkpoint
from vla_rl.checkpoints.opening import reopen_checkpoint
from vla_rl.checkpoints.placing import place
from vla_rl.episode import BusySeconds
from vla_rl.errors import InputError
from vla_rl.learner.compiling import CompiledBlocks
from vla_rl.learner.critic import saved_value_function
from vla_rl.learner.emulation import Float32Products, cpu_has_bf16
from vla_rl.learner.interface import PolicyCalls, RankSetup, Started, StartingWeights, Store
from vla_rl.learner.rollout.loop import RolloutLoop
from vla_rl.learner.rollout.worker import RolloutWorker
from vla_rl.learner.sharding import is_large
from vla_rl.policy import Policy
from vla_rl.preflight.fitting import Changes
from vla_rl.utils import activity
from vla_rl.utils.text import spell_settings

_MAX_THREADS = 8


class Rank(RolloutWorker, PolicyCalls):
    def __init__(self, setup: RankSetup) -> None:
        super().__init__(setup)
        # The number of threads decides the order of floating-point sums.
        self._cores = 1 if self._config.deterministic else min(setup.cores, _MAX_THREADS)
        self._loader_cores = 0
        self._cache_budget = 0.0  # bytes, for the caches of its records
        self._blocks: CompiledBlocks | None = None
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        self._cleanup.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())

    def start(self, weights: StartingWeights, store: Store, ranks_per_node: int) -> Started:
        config = self._config
        activity.note("opening its device")
        self._device = device = _claim_device(config.device, config.precision)
        gpu_uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        pool = self._start_envs(gpu_uuid) if self._kind.simulates(config) else None
        torch.use_deterministic_algorithms(config.deterministic)
        torch.manual_seed(config.seed)

        activity.note("importing and loading the model")
        policy, origin = self._load(weights)
        if device.type == "cpu" and config.precision == "bf16" and is_large(policy) and not cpu_has_bf16():
            self._cleanup.enter_context(Float32Products())
        # `auto` skips jobs that are too short to gain, and deterministic ones, since it decides by timing.
        may_gain = device.type == "cuda" and self._kind.learns and is_large(policy) and not config.deterministic
        blocks = CompiledBlocks(policy) if (may_gain if config.compile == "auto" else config.compile) else None
        if blocks:
            self._use_threads(self._cores if device.type == "cpu" else self._cores // 2)
        chosen = self._place(policy, origin, weights, store, ranks_per_node)
        why_eager = blocks and self._compile(blocks)
        self._blocks = blocks
        if pool:
            self._loop = RolloutLoop(policy, pool, self._config, self._cache_budget)
        return Started(
            spell_settings(chosen | ({"compile": blocks.enabled} if blocks else {})),
            f"torch.compile is off, and the model runs eagerly: {why_eager}." if why_eager else None,
            torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        )

    def load_value_head(self, checkpoint: Path) -> None:
        self._loop.value_function = saved_value_function(checkpoint)

    def begin_rollout(self) -> None:
        super().begin_rollout()
        self._use_threads(self._cores // 2)  # the envs need the rest
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # simulators render on this GPU, and cannot use what the update left cached

    def end_rollout(self) -> BusySeconds:
        self._use_threads(self._cores - self._loader_cores)
        return super().end_rollout()

    def _load(self, weights: StartingWeights) -> tuple[Policy, Checkpoint]:
        """The current policy, and the checkpoint that the run began from if that is still needed."""
        config, platform = self._config, self._setup.platform
        origin = None
        if not weights.latest or config.model.lora_rank or self._kind.uses_reference(config):
            origin = reopen_checkpoint(weights.first, config.model, platform, statistics=weights.statistics)
        if origin and not weights.latest:
            return origin.load(self._kind.from_scratch(config)), origin
        # The run's own checkpoint is already adapted, and keeps its statistics even if the data set is gone.
        adapted = config.model.model_copy(update={"adapt": False, "base_path": None})
        latest = reopen_checkpoint(weights.latest or weights.first, adapted, platform, origin)
        return latest.load(), origin or latest

    def _place(
        self, policy: Policy, origin: Checkpoint, weights: StartingWeights, store: Store, ranks_per_node: int
    ) -> Changes:
        """Puts the weights on the device. Returns the settings that it chose for that."""
        place(policy, self._device, self._config.precision)
        return {}

    def _compile(self, blocks: CompiledBlocks) -> str | None:
        """Returns why the blocks stay eager, if they do."""
        activity.note("compiling the model")
        return blocks.warm_up(learns=self._kind.learns, must_be_faster=self._config.compile == "auto")

    def _use_threads(self, count: int) -> None:
        """A compiled graph is valid for one thread count, so after compilation the count stays fixed."""
        if not (self._blocks and self._blocks.enabled):
            torch.set_num_threads(max(count, 1))


def _claim_device(device: str, precision: str) -> torch.device:
    if device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError(
            f"nvidia-smi lists a GPU, but torch {torch.__version__} cannot use it. Install the build for this "
            "driver with `python -m vla_rl.machine.torch_build auto`, or set device=cpu."
        )
    torch.cuda.set_device(0)  # Ray shows each rank only its own GPU
    # cuDNN's attention plans each new shape for some tenths of a second, and attention is 2% of the work.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if precision == "float32":
        torch.backends.cudnn.allow_tf32 = False  # by default, convolutions round their inputs to 10 bits
    return torch.device("cuda", 0)
