"""A rough estimate of a job's host memory, which errs high. docs/doctor.md compares it with measurements."""

import contextlib
import math
from typing import Literal

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.files import read_json
from vla_rl.config.schema import Config
from vla_rl.suite import Suite

Purpose = Literal["train", "eval", "sft"]
GIB = 1 << 30
_FIXED = 1.15 * GIB  # the driver, Ray's own processes, and the libraries that all ranks share
_RANK = {"cpu": 1 * GIB, "cuda": 3 * GIB}  # without weights; CUDA's and NCCL's part is a guess
_CHUNK_OVERHEAD = 2048  # bytes of tokens, log-probabilities and Python objects beside a chunk's frames


def host_memory(config: Config, purpose: Purpose, suite: Suite, checkpoint: Checkpoint) -> int:
    """Peak bytes over all processes, for a config whose machine settings are filled in.

    It leaves out the activations of a large model on the CPU.
    """
    ranks, envs, actors = config.ranks, config.rollout.envs_per_rank, actors_per_rank(config)
    assert ranks and envs
    crowding = max(math.ceil(envs / actors) / suite.envs_per_actor, 1)
    simulators = ranks * actors * crowding * suite.actor_memory_gib * GIB
    weights = parameter_count(checkpoint) * _bytes_a_parameter(config, purpose)
    return int(_FIXED + ranks * _RANK[config.device] + simulators + weights + _kept(config, purpose, suite, checkpoint))


def actors_per_rank(config: Config) -> int:
    assert config.rollout.envs_per_rank and config.rollout.envs_per_actor
    return math.ceil(config.rollout.envs_per_rank / config.rollout.envs_per_actor)


def parameter_count(checkpoint: Checkpoint) -> int:
    """From the sizes of the weight files, or from their index while they have not been downloaded."""
    files = [checkpoint.folder / name for name in checkpoint.weight_files()]
    size = sum(file.stat().st_size for file in files if file.is_file())
    if not all(file.is_file() for file in files):
        for index in checkpoint.folder.glob("*.index.json"):
            match read_json(index):
                case {"metadata": {"total_size": int(total)}}:
                    size = max(size, total)
    with contextlib.suppress(OSError, IndexError), files[0].open("rb") as file:
        header = file.read(1 << 16)  # a safetensors file starts with the type of each tensor, as JSON
        if b'"F32"' in header and b'F16"' not in header:
            return size // 4
    return size // 2


def _bytes_a_parameter(config: Config, purpose: Purpose) -> int:
    assert config.ranks
    files = 4  # mapped once for all ranks, and float32 at most
    saving = 0 if purpose == "eval" else 4  # one whole copy
    if config.device == "cuda":
        return max(files, saving)  # by the first save, the kernel can drop the files
    sharded = 0 if purpose == "eval" else 16  # weights, gradients and Adam's two moments
    return files + saving + sharded + 4 * config.ranks  # each rank acts with a whole copy


def _kept(config: Config, purpose: Purpose, suite: Suite, checkpoint: Checkpoint) -> int:
    """The episodes that the ranks hold at once, if none ends early."""
    episodes = {"train": config.train.groups * config.algorithm.group_size, "sft": config.sft.episodes, "eval": 0}
    platform = checkpoint.platform
    frames = (checkpoint.settings.num_images or 1) * platform.image_size**2 * 3
    each = suite.max_steps if purpose == "sft" else math.ceil(suite.max_steps / platform.chunk_length)
    return episodes[purpose] * each * (frames + _CHUNK_OVERHEAD)
