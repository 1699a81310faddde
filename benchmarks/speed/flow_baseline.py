"""RLinf's procedure for flow policies, on our own network, and the models and inputs that it is compared on.

As RLinf's `openpi_action_model.py`, it computes three cameras and a prompt of the greatest length, and masks what the
robot lacks. It computes the prefix once per chunk when acting, and again in every pass of the update. The VLM is
frozen, and the update has one pass per epoch, through one denoising step. It shares our attention, our preprocessing
and our optimiser, and like us it skips most of the VLM's last layer, which RLinf computes.
"""

import copy
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.config.recipe import config_from
from vla_rl.episode import Chunk, Trajectory
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.learner.update import Update
from vla_rl.models.flow.architecture import FULL_SIZE
from vla_rl.models.flow.layers import rotation
from vla_rl.models.flow.modeling import Prefix
from vla_rl.models.flow.policy import FlowPolicy, Record
from vla_rl.platforms import ALOHA, LIBERO, Observation, RobotPlatform
from vla_rl.sampling import Sampling


class Case(NamedTuple):
    family: str
    platform: RobotPlatform
    cameras: int
    prompt: str
    predicted_actions: int
    executed_actions: int
    denoising_steps: int


CASES = {
    "pi0.5, RLinf's LIBERO": Case("pi05", LIBERO, 2, "task", 10, 5, 5),
    "pi0, RLinf's LIBERO": Case("pi0", LIBERO, 2, "task", 50, 5, 4),
    "pi0.5, LeRobot's LIBERO": Case("pi05", LIBERO, 2, "task_padded_state", 50, 10, 10),
    "pi0.5, RLinf's RoboTwin": Case("pi05", ALOHA, 3, "task_state", 50, 50, 5),
    "SmolVLA, LIBERO": Case("smolvla", LIBERO, 2, "task", 50, 10, 10),
}
INSTRUCTION = "pick up the black bowl in the top drawer of the wooden cabinet and place it on the plate"  # a long one
TINY = {"image_size": 32, "patch_size": 8, "vision_width": 16, "vision_mlp": 24, "vision_depth": 1, "vision_heads": 2}
TINY |= {"vocabulary": 8, "width": 24, "mlp": 32, "expert_width": 16, "expert_mlp": 24, "depth": 3, "head_size": 8}
_PI_CAMERAS = 3  # SmolVLA, which RLinf does not have, gets no masked camera
_WIDTHS = ("vision_width", "vision_mlp", "width", "mlp", "expert_width", "expert_mlp", "head_size")


class RLinfPolicy(FlowPolicy):
    def __init__(self, ours: FlowPolicy) -> None:
        """It shares the weights of `ours`."""
        checkpoint = copy.copy(ours.checkpoint)
        checkpoint.settings = checkpoint.settings.model_copy(update={"cache_prefix": False})
        super().__init__(ours.module, checkpoint)
        self.compute_device, self.compute_dtype = ours.compute_device, ours.compute_dtype
        self._computed = self.platform.chunk_length

    def prefix(self, observations: Sequence[Observation]) -> Prefix:
        """The masked cameras come last, where the expert expects padding. That changes no result and no cost."""
        vlm, sizes, scale = self.module.vlm, self._sizes, math.sqrt(self._sizes.width)
        prompts, cameras = list(map(self.tokens, observations)), len(self.cameras)
        tokens = self.tensor([prompt + [0] * (sizes.max_tokens - len(prompt)) for prompt in prompts], torch.long)
        masked = 0 if sizes.is_smolvla else _PI_CAMERAS - cameras
        images = vlm.image_tokens(functional.pad(self.pixels(observations), (0,) * 7 + (masked,), value=-1))
        images = images * scale if sizes.is_smolvla else images
        parts = [images[:, :cameras].flatten(1, 2), vlm.embed_tokens(tokens) * scale, images[:, cameras:].flatten(1, 2)]
        lengths = self.tensor([cameras * sizes.image_tokens + len(prompt) for prompt in prompts], torch.long)
        if sizes.is_smolvla:
            parts.insert(0, vlm.state_proj(self.states(observations).to(self.dtype))[:, None])
            lengths = lengths + 1
        hidden = torch.cat(parts, 1)
        index = torch.arange(hidden.shape[1], device=self.device)
        positions, mask = index[None], (index < lengths[:, None])[:, None]
        if sizes.is_smolvla:  # the state has the last position, and no other token of the prefix sees it
            positions, mask = (index - 1) % lengths[:, None], mask & ((index > 0) | (index[:, None] == 0))
        rope, layers = rotation(positions, sizes.head_size), []
        for layer in vlm.layers:
            keys, values, *output = layer(hidden, rope, mask)
            layers.append((keys, values))
            hidden = output[0] if output else hidden
        return Prefix(layers, lengths)


def cpu_size(family: str) -> dict[str, int]:
    """An eighth of each width and a third of the layers. The images and the numbers of tokens are the real ones."""
    full = FULL_SIZE[family]
    depths = {"depth": full.depth // 3, "vision_depth": full.vision_depth // 3}
    return {name: getattr(full, name) // 8 for name in _WIDTHS} | depths | {"vision_heads": 2, "vocabulary": 8}


def open_case(case: Case, sizes: dict[str, int], precision: str = "float32", batch: int = 1) -> tuple[Any, Any]:
    """The config and the checkpoint of a model with random weights. `sizes` are those that differ from the real ones.

    PaliGemma's tokenizer is gated. Like it, this one makes a token of each word, each digit and each other character.
    """
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "<bos>": 1, "the": 2, " the": 3}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?[A-Za-z]+|[^A-Za-z]"), "isolated")
    with tempfile.TemporaryDirectory() as name:
        tokenizer.save(f"{name}/tokenizer.json")
        (file := Path(name, "sizes.yaml")).write_text(yaml.safe_dump(sizes))
        model = {"kind": "flow", "architecture": case.family, "sizes_file": str(file), "tokenizer_path": name}
        model |= {"num_images": case.cameras, "freeze_vlm": True}
        model |= {key: getattr(case, key) for key in Case._fields[3:]}
        settings = {"env.suite": "tabletop", "precision": precision, "train.micro_batch_chunks": batch}
        settings |= {"rollout.temperature": 1, "algorithm.ratio": "chunk"}
        config = config_from(settings | {f"model.{key}": value for key, value in model.items()})
        return config, open_checkpoint(config.model, case.platform)


def random_observations(policy: FlowPolicy, count: int) -> list[Observation]:
    rng, blank = np.random.default_rng(0), policy.blank_observation(INSTRUCTION)
    frames = rng.integers(256, size=(count, *blank.images.shape), dtype=np.uint8)
    return [blank._replace(images=images, proprio=rng.uniform(-1, 1, blank.proprio.shape)) for images in frames]


def count_flops(checkpoint: Any) -> dict[str, int]:
    """The matrix products for one chunk, by the names of `prepare_work`. They are counted on tensors without data."""
    with torch.device("meta"):
        ours = checkpoint.load()
    [observation], sizes = random_observations(ours, 1), checkpoint.architecture
    with FlopCounterMode(display=False) as vlm:
        tokens = ours.prefix([observation]).layers[0][0].shape[2]
    cache = torch.empty(tokens, sizes.depth, 2, sizes.kv_heads, sizes.head_size, device="meta")
    after, counts = np.zeros((checkpoint.executed_actions, checkpoint.platform.action_size)), {}
    for name, policy, prefix in (("ours", ours, cache), ("rlinf", RLinfPolicy(ours), None)):
        x = np.zeros((policy._computed, sizes.padded_size))
        with torch.no_grad(), FlopCounterMode(display=False) as acting:
            policy.denoise([observation], x[None])  # a Gaussian step has the products of a plain one
        with FlopCounterMode(display=False) as update:
            policy.evaluate([Record(observation, 0, x, after, prefix)], Sampling()).logprobs.sum().backward()
        counts |= {f"acting_{name}": acting.get_total_flops(), f"update_{name}": update.get_total_flops()}
    return counts | {"update_uncached": counts["update_ours"] + vlm.get_total_flops()}


def prepare_work(config: Any, checkpoint: Any, device: torch.device, batches: int) -> dict[str, Callable[[], Any]]:
    """Functions to time, on one rank with FSDP. Each acts on `batches` batches, or makes an optimiser step on them.

    `update_uncached` is our update on records that memory.trajectory_gib had no room to cache.
    """
    with device:
        ours = checkpoint.load()
    sharded = ShardedPolicy(ours, device, config.precision, config.memory)
    update, rlinf, size = Update(sharded, config, checkpoint), RLinfPolicy(ours), config.train.micro_batch_chunks
    observations, rng = random_observations(ours, size), np.random.default_rng(0)

    def act(policy: FlowPolicy) -> list[Any]:
        sharded.gather()
        pending = [policy.decide(observations, [rng] * size, Sampling()) for _ in range(batches)]
        return [decision for batch in pending for decision in batch]

    def learn(policy: FlowPolicy, decisions: list[Any]) -> Callable[[], dict[str, float]]:
        chunks = [Chunk(decision.record, decision.logprobs, 0.0, len(decision.actions)) for decision in decisions]
        episodes = [(Trajectory(None, chunks=[chunk]), rng.normal()) for chunk in chunks]

        def run() -> dict[str, float]:
            sharded.policy = policy
            metrics = update([episodes])
            if metrics["skipped"] or not metrics["grad_norm"] > 0:
                raise RuntimeError(f"The update made no optimiser step: {metrics}")
            return metrics

        return run

    cached = act(ours)
    return {
        "acting_ours": lambda: act(ours),
        "acting_rlinf": lambda: act(rlinf),
        "update_ours": learn(ours, cached),
        "update_uncached": learn(ours, [one._replace(record=ours.without_cache(one.record)) for one in cached]),
        "update_rlinf": learn(rlinf, act(rlinf)),
    }
