"""The update on episodes that last half the horizon on average, against the peers' procedures.

All sides use the same weights, micro-batches of at most 8 chunks, AdamW, and FSDP on one rank with every core, with the
weights gathered once for each optimiser step. In float32 that is one optimiser step. In bf16 it is the four of a
default training step, so that old log-probabilities cost what they do there. A CPU without bf16 emulates it for all.
The baselines pad each episode to the horizon, run Hugging Face's own Llama, and have their pixels ready beforehand.

- As SimpleVLA-RL: logits of the whole vocabulary at every position, and a pass each for old log-probs and entropy.
- As RLinf: one pass. It gets only the action tokens' logits, although RLinf computes them all.

The vocabulary is half of this model's work and 2% of a 7B model's, so the first is also measured without it.
No two observations are equal here, as on 8 GPUs, where a rank has one episode of each group.
"""

import contextlib
import ctypes
import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.shaped import open_job, roll_out, write_checkpoint
from benchmarks.speed.rows import Row
from vla_rl.episode import Trajectory
from vla_rl.learner.emulation import Float32Products, cpu_has_bf16
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.learner.update import Update
from vla_rl.models.openvla_oft.modeling import ChunkOutput
from vla_rl.preflight.fitting import with_changes

CHUNK, MICRO_BATCH = 8, 8
STEPS = (64, 29, 19, 16)  # of each episode; the first is the horizon
MINIBATCHES = {"float32": 1, "bf16": 4}
TOLERANCE = {"float32": 1e-4, "bf16": 0.1}  # of a gradient's relative L2 error
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def plain_forward(model, input_ids, attention_mask, pixel_values, whole_vocabulary: bool) -> ChunkOutput:
    """Every layer at every position. The prompts are of one length."""
    prompt, stop = model._embed_prompt(input_ids, attention_mask, pixel_values, None, None)
    (batch, length, hidden), slots, ids = prompt.shape, model.config.chunk_tokens, model.config.action_token_ids
    sequence = torch.cat([prompt, prompt.new_zeros(batch, slots, hidden), stop], dim=1)
    mask = torch.ones(sequence.shape[1], dtype=torch.bool).expand(batch, 1, sequence.shape[1], -1)
    llama, read = model.language_model, slice(length - 1, length - 1 + slots)
    states = llama.model(inputs_embeds=sequence, attention_mask=mask, use_cache=False).last_hidden_state
    if whole_vocabulary:
        return ChunkOutput(logits=llama.lm_head(states)[:, read, ids].float().clone())
    return ChunkOutput(logits=torch.nn.functional.linear(states[:, read], llama.lm_head.weight[ids]).float().clone())


class Peer:
    """The loss is the mean over episodes of the mean over each one's executed tokens, as ours is by default."""

    def __init__(self, sharded: ShardedPolicy, config, episodes) -> None:
        self._sharded, self._config, policy = sharded, config, sharded.policy
        self._model = policy.module
        self._model.forward = functools.partial(plain_forward, self._model)
        self.optimizer = torch.optim.AdamW(sharded.parameters, lr=config.train.lr, fused=True)
        horizon, self._batches = config.env.max_steps // CHUNK, []
        for trajectory, advantage in episodes:
            chunks = trajectory.chunks + trajectory.chunks[-1:] * (horizon - len(trajectory.chunks))
            weights = (torch.arange(horizon * CHUNK) < trajectory.steps) / (trajectory.steps * 7 * len(episodes))
            for start in range(0, horizon, MICRO_BATCH):
                part = slice(start, start + MICRO_BATCH)
                tokens = np.stack([chunk.record.tokens for chunk in chunks[part]])
                batch = {
                    "inputs": policy.processor([chunk.record.observation for chunk in chunks[part]], policy.device),
                    "bins": torch.from_numpy(tokens - self._model.config.action_token_ids.start),
                    "sampled": torch.from_numpy(np.stack([chunk.logprobs for chunk in chunks[part]])),
                    "weights": weights.view(horizon, CHUNK, 1)[part],
                }
                self._batches.append(batch | {"advantage": advantage})

    def __call__(self, extra_passes: bool, whole_vocabulary: bool) -> None:
        algorithm, run = self._config.algorithm, functools.partial(self._pass, whole_vocabulary=whole_vocabulary)
        self._sharded.gather()
        with torch.no_grad():
            old = [run(batch)[0] if extra_passes else batch["sampled"] for batch in self._batches]
        with self._sharded.accumulating_locally() as gradients:
            for batch, old_logprobs in zip(self._batches, old, strict=True):
                ratio = (run(batch)[0] - old_logprobs).exp()
                clipped = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
                loss = torch.maximum(-batch["advantage"] * ratio, -batch["advantage"] * clipped)
                (loss * batch["weights"]).sum().backward()
        gradients.reduce()
        self._sharded.step(self.optimizer, 0.0, self._config.train.max_grad_norm)
        if extra_passes:
            self._sharded.gather()
            with torch.no_grad():
                self.entropy = sum((run(batch)[1] * batch["weights"]).sum() for batch in self._batches)
            self._sharded.reshard()

    def _pass(self, batch: dict, whole_vocabulary: bool) -> tuple[Tensor, Tensor]:
        logits = self._model(**batch["inputs"], whole_vocabulary=whole_vocabulary).logits
        logprobs = (logits / self._config.rollout.temperature).log_softmax(-1).unflatten(1, (CHUNK, -1))
        return logprobs.gather(-1, batch["bins"][..., None])[..., 0], -(logprobs.exp() * logprobs).sum(-1)


def keep_freed_memory() -> None:
    """As CUDA's allocator does. Otherwise a third of the time is page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def sample_episodes(sharded: ShardedPolicy, steps: tuple[int, ...]) -> list[tuple[Trajectory, float]]:
    sharded.gather()
    episodes = roll_out(sharded.policy, len(steps), steps[0] // CHUNK)
    for (trajectory, _), length in zip(episodes, steps, strict=True):
        starts = range(0, length, CHUNK)
        trajectory.chunks = [trajectory.chunks[i // CHUNK]._replace(steps=min(CHUNK, length - i)) for i in starts]
    return episodes


def time_sides(folder: Path, precision: str, repeats: int, steps: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Each side's seconds in each repeat."""
    # The learning rate is too small to change a weight, so every step has the same gradient. It is never clipped.
    settings = [f"env.max_steps={steps[0]}", f"precision={precision}", "train.lr=1e-30", "train.max_grad_norm=1e9"]
    config, checkpoint = open_job(folder, "libero_spatial", [*settings, f"train.micro_batch_chunks={MICRO_BATCH}"])
    ours, theirs = (ShardedPolicy(checkpoint.load(), torch.device("cpu"), precision) for _ in range(2))
    keep_freed_memory()
    episodes, count = sample_episodes(ours, steps), MINIBATCHES[precision]
    update, peer = Update(ours, config, checkpoint), Peer(theirs, config, episodes)
    recomputing = Update(ours, with_changes(config, {"algorithm.old_logprobs": "recompute"}), checkpoint)
    recomputing.optimizer = update.optimizer
    latest: dict[str, list[Tensor]] = {}
    for optimizer, sharded in ((update.optimizer, ours), (peer.optimizer, theirs)):
        optimizer.register_step_pre_hook(
            lambda *_, sharded=sharded: latest.update(gradient=[w.grad.to_local() for w in sharded.parameters])
        )

    def take_gradient() -> Tensor:
        return torch.cat([gradient.flatten() for gradient in latest.pop("gradient")])

    sides: dict[str, Callable[[], object]] = {
        "ours": lambda: update([episodes] * count),
        "RLinf": lambda: [peer(extra_passes=False, whole_vocabulary=False) for _ in range(count)],
    }
    if precision == "bf16":
        sides["recomputing"] = lambda: recomputing([episodes] * count)
    else:
        sides["SimpleVLA-RL"] = lambda: peer(extra_passes=True, whole_vocabulary=True)
        sides["action logits"] = lambda: peer(extra_passes=True, whole_vocabulary=False)
    peer(extra_passes=False, whole_vocabulary=False)  # these two make Adam's state
    update([episodes])
    expected, seconds = take_gradient(), {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            began = time.perf_counter()
            side()
            seconds[name].append(time.perf_counter() - began)
            error = (take_gradient() - expected).norm() / expected.norm()
            assert error < TOLERANCE[precision], f"the gradient of {name} differs by {error:.2g}"
    return {name: np.array(values) for name, values in seconds.items()}


def measure(repeats: int, steps: tuple[int, ...] = STEPS) -> list[Row]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), "small-32k")
        float32 = time_sides(Path(folder), "float32", repeats, steps)
        with contextlib.nullcontext() if cpu_has_bf16() else Float32Products():
            bf16 = time_sides(Path(folder), "bf16", repeats, steps)
    dist.destroy_process_group()

    def row(words: str, seconds: dict, theirs: str, ours: str = "ours", at_least: float | None = None) -> Row:
        detail = f"{median(seconds[ours]):.1f} s against {median(seconds[theirs]):.1f} s"
        return Row(words, (seconds[theirs] / seconds[ours]).tolist(), at_least=at_least, detail=detail)

    return [
        row("The float32 update, against SimpleVLA-RL", float32, "SimpleVLA-RL", at_least=3),
        row("The float32 update, against SimpleVLA-RL with only the action logits", float32, "action logits"),
        row("The float32 update, against RLinf", float32, "RLinf", at_least=1.8),
        row("The bf16 update, against RLinf", bf16, "RLinf", at_least=1.8),
        row("The bf16 update with `algorithm.old_logprobs=recompute`, against RLinf", bf16, "RLinf", "recomputing"),
    ]
