"""A job's memory by part, from its config alone. docs/gpu.md compares the estimate with measurements."""

import contextlib
import functools
import math
from dataclasses import dataclass

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.files import read_json
from vla_rl.config.schema import ResolvedConfig
from vla_rl.jobs import JobKind
from vla_rl.preflight.tensors import Parts, Tensors, total
from vla_rl.sizes import Block, Sizes
from vla_rl.suite import Suite
from vla_rl.utils.limits import GIB

MOST_LOADERS = 4  # of a rank, by default
_LOADER = 0.125 * GIB  # TensorFlow adds to that, for RLDS
_FIXED = 1.15 * GIB  # the driver, Ray's own processes, and the libraries that all ranks share
_RANK = {"cpu": 1 * GIB, "cuda": 3 * GIB}  # without weights; CUDA's and NCCL's part is a guess
CUDA_BYTES = 1.5 * GIB  # of a card, for the context, NCCL's buffers and workspaces: a guess
_FRAGMENTS = 0.05  # of the tensors on a card: a guess
_SFT_BATCHES = 16  # held at once: those held out, those in use, and those that the loaders make and pass on
_CHUNK_OVERHEAD = 2048  # bytes of tokens, log-probabilities and Python objects beside a chunk's frames


@dataclass(frozen=True)
class Estimate:
    """Bytes by part. Of the phases, only the largest counts."""

    gpu: dict[str, Parts]  # one card, by phase; empty on the CPU
    host: dict[str, Parts]  # one host, by phase
    spilled: int  # to a host's disk
    # The tensors alone at their peak, without guesses or episodes that may end early.
    surely_on_gpu: int
    surely_on_host: int

    @property
    def gpu_peak(self) -> int:
        return _peak(self.gpu)

    @property
    def host_peak(self) -> int:
        return _peak(self.host)


def estimate(
    config: ResolvedConfig, kind: JobKind, suite: Suite, checkpoint: Checkpoint | None, ranks: int | None = None
) -> Estimate:
    """For a host with that many of the ranks. Default: all."""
    ranks = ranks or config.ranks
    tensors = tensors_of(config, kind, checkpoint)
    on_device, on_host = tensors.on_device(), tensors.on_host()
    kept, spilled = episode_bytes(config, kind, suite.max_steps, checkpoint)
    gpu: dict[str, Parts] = {}
    if config.device == "cuda":
        simulators = _drawing_bytes(config, kind, suite)
        for phase, parts in on_device.items():
            overhead = CUDA_BYTES + _FRAGMENTS * total(parts)
            gpu[phase] = parts | {"simulators": simulators, "CUDA and fragments": overhead}
    loaders = (config.sft.loaders or MOST_LOADERS) if kind.learns_from_demos else 0
    host = {
        phase: {name: ranks * size for name, size in parts.items()}
        | {
            "episodes": ranks * kept,
            "simulators": ranks * _actors(config, kind, suite) * suite.actor_memory_gib * GIB,
            "Python, torch and Ray": _FIXED + ranks * (_RANK[config.device] + loaders * _LOADER),
        }
        for phase, parts in on_host.items()
    }
    return Estimate(gpu, host, ranks * spilled, _peak(on_device) if gpu else 0, ranks * _peak(on_host))


def still_to_come(config: ResolvedConfig, kind: JobKind, suite: Suite, checkpoint: Checkpoint, has_adam: bool) -> int:
    """The bytes of a rank's device that are free when it probes its micro-batch, and will not stay so.

    `train` probes after a rollout, so there the simulators and the episodes have taken their real memory already.
    """
    adam = 0 if has_adam else tensors_of(config, kind, checkpoint).on_device()["update"]["Adam"]
    if kind.learns_from_rollouts:
        return int(adam)
    if config.device == "cuda":
        return int(adam + _drawing_bytes(config, kind, suite))
    kept, _ = episode_bytes(config, kind, suite.max_steps, checkpoint)
    return int(adam + kept + _actors(config, kind, suite) * suite.actor_memory_gib * GIB)


def tensors_of(config: ResolvedConfig, kind: JobKind, checkpoint: Checkpoint | None) -> Tensors:
    return Tensors(config, kind, _sizes(config.precision, checkpoint))


def episode_bytes(
    config: ResolvedConfig, kind: JobKind, max_steps: int, checkpoint: Checkpoint | None
) -> tuple[int, int]:
    """What a rank holds at once in memory and on disk, if no episode ends early."""
    if checkpoint is None:
        return 0, 0
    platform, budget = checkpoint.platform, config.memory.trajectory_gib
    record = (checkpoint.settings.num_images or 1) * platform.image_size**2 * 3 + _CHUNK_OVERHEAD
    if not kind.learns_from_rollouts:
        return (_SFT_BATCHES * config.sft.batch_chunks * record // config.ranks if kind.learns_from_demos else 0), 0
    record += _sizes(config.precision, checkpoint).features if config.memory.freeze_vision else 0
    chunks = config.train.groups * config.algorithm.group_size * math.ceil(max_steps / platform.chunk_length)
    size = chunks * record // config.ranks
    kept = size if budget is None else min(size, int(budget * GIB))
    played = size * (1 + config.train.top_up * config.algorithm.filter)  # a dropped group stays in the file
    return kept, int(played) - kept if kept < size else 0


def actors_per_rank(config: ResolvedConfig) -> int:
    return math.ceil(config.rollout.envs_per_rank / config.rollout.envs_per_actor)


def parameter_count(checkpoint: Checkpoint) -> int:
    """From the sizes of the weight files, or from their index while they have not been downloaded."""
    checkpoint = checkpoint.base
    files = [checkpoint.folder / name for name in checkpoint.weight_files()]
    size = sum(file.stat().st_size for file in files if file.is_file())
    if not all(file.is_file() for file in files):
        for index in checkpoint.folder.glob("*.index.json"):
            match read_json(index):
                case {"metadata": {"total_size": int(listed)}}:
                    size = max(size, listed)
    with contextlib.suppress(OSError, IndexError), files[0].open("rb") as file:
        header = file.read(1 << 16)  # a safetensors file starts with the type of each tensor, as JSON
        if b'"F32"' in header and b'F16"' not in header:
            return size // 4
    return size // 2


@functools.lru_cache(maxsize=4)  # the search for settings asks hundreds of times
def _sizes(precision: str, checkpoint: Checkpoint | None) -> Sizes:
    """A model that gives none is taken as many small units, without activations."""
    if checkpoint is None:
        return Sizes([Block(1, 0)])
    given = checkpoint.sizes(2 if precision == "bf16" else 4)
    return given or Sizes([Block(100, parameter_count(checkpoint) // 100)])


def _actors(config: ResolvedConfig, kind: JobKind, suite: Suite) -> float:
    """A rank's, counting one with more envs than the suite puts in an actor as so many more."""
    if not kind.simulates(config):
        return 0
    actors = actors_per_rank(config)
    return actors * max(math.ceil(config.rollout.envs_per_rank / actors) / suite.envs_per_actor, 1)


def _drawing_bytes(config: ResolvedConfig, kind: JobKind, suite: Suite) -> float:
    """What a rank's simulators take of its card."""
    return 0 if config.ray.env_nodes == "cpu" else _actors(config, kind, suite) * suite.actor_gpu_gib * GIB


def _peak(phases: dict[str, Parts]) -> int:
    return max(map(total, phases.values()), default=0)
