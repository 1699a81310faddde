"""GRPO's update, on one rank. The gradient is one process's, for any number of ranks and any micro-batch size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vla_rl.algorithms import losses
from vla_rl.algorithms.custom import Custom
from vla_rl.algorithms.schedules import warmed_up
from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import Config
from vla_rl.copies import to_device
from vla_rl.rollout.trajectory import Chunk, Trajectory
from vla_rl.runtime import activity
from vla_rl.training.reference import Reference
from vla_rl.training.sharding import ShardedPolicy

Minibatch = Sequence[tuple[Trajectory, float]]  # this rank's episodes, with their advantages


@dataclass
class MicroBatch:
    records: list[object]
    sampled_logprobs: Tensor
    old_logprobs: Tensor | None  # None: those of its first pass, which comes before any optimiser step
    advantages: Tensor
    steps: Tensor
    step_weights: Tensor
    reference_logprobs: Tensor | None = None


class Update:
    def __init__(self, sharded: ShardedPolicy, config: Config, first: Checkpoint) -> None:
        """`first` is the checkpoint that the run began from."""
        self._sharded, self._config = sharded, config
        self.optimizer = torch.optim.AdamW(
            sharded.parameters, lr=config.train.lr, weight_decay=config.train.weight_decay, fused=True
        )
        self._custom_loss = Custom.of(config.algorithm, "loss")
        if self._custom_loss:
            platform = first.platform
            losses.try_custom_loss(self._custom_loss, config.algorithm, platform.chunk_length, platform.action_size)
        self._reference = Reference(sharded, config, first) if config.algorithm.kl_coef else None

    def __call__(self, minibatches: Sequence[Minibatch], steps_done: int = 0) -> dict[str, float]:
        """One optimiser step for each minibatch, in each pass. `steps_done` counts training steps."""
        lr = warmed_up(self._config.train.lr, steps_done, self._config.train.warmup_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        batches = self.prepare(minibatches) * self._config.algorithm.passes
        steps = []
        for micro_batches in batches:
            measures = self.accumulate(micro_batches)
            norm = self._sharded.step(self.optimizer, measures["loss"], self._config.train.max_grad_norm)
            if norm is not None:
                steps.append(measures | {"grad_norm": norm})
        means = {name: fmean(step[name] for step in steps) for name in steps[0]} if steps else {}
        if steps:
            means["logprob_mismatch"] = steps[0]["logprob_mismatch"]  # later, the weights have moved too
        return means | {"lr": lr, "skipped": len(batches) - len(steps)}

    def prepare(self, minibatches: Sequence[Minibatch]) -> list[list[MicroBatch]]:
        """Each minibatch's micro-batches, with all that stays the same from pass to pass."""
        self._sharded.reshard()
        batches = [self.split(minibatch) for minibatch in minibatches]
        if self._reference:
            every = [batch for micro_batches in batches for batch in micro_batches]
            for batch, logprobs in zip(every, self._reference.logprobs([b.records for b in every]), strict=True):
                batch.reference_logprobs = logprobs
        if self._config.precision != "float32":
            self._recompute_old_logprobs(batches)
        return batches

    def split(self, minibatch: Minibatch) -> list[MicroBatch]:
        """Weighs each action among those of all ranks. Every rank gets as many micro-batches."""
        episodes, steps = self._sharded.reduce([len(minibatch), sum(trajectory.steps for trajectory, _ in minibatch)])
        average, horizon = self._config.algorithm.loss_average, self._config.env.max_steps
        episode_rows = [
            [(chunk, advantage, weight) for chunk in trajectory.chunks]
            for trajectory, advantage in minibatch
            for weight in [losses.action_weight(average, trajectory.steps, episodes, steps, horizon)]
        ]
        # A group's first observations are equal, and a policy can share their pass if they are in the same one.
        rows = [row for own in episode_rows for row in own[:1]] + [row for own in episode_rows for row in own[1:]]
        size = self._config.train.micro_batch_chunks
        [most] = self._sharded.reduce([len(rows)], dist.ReduceOp.MAX)
        # A rank that has run out still joins the others' passes, with real data: zero times NaN is not zero.
        filler = [(Chunk(self._sharded.filler.record, self._sharded.filler.logprobs, 0.0, 1), 0.0, 0.0)]
        return [self._micro_batch(rows[start : start + size] or filler) for start in range(0, int(most), size)]

    def accumulate(self, micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
        """Leaves the minibatch's gradient on the parameters."""
        totals: Any = 0
        for batch, logprobs, entropy in self._passes(micro_batches):
            terms = self._terms(batch, logprobs, entropy)
            # FSDP averages gradients over the ranks, and the weights already divide by all of their episodes.
            (losses.weighted_sum(terms["loss"], batch.steps, batch.step_weights) * dist.get_world_size()).backward()
            with torch.no_grad():
                totals += torch.stack([losses.weighted_sum(t, batch.steps, batch.step_weights) for t in terms.values()])
        measures = dict(zip(terms, self._sharded.reduce(totals), strict=True))
        if self._custom_loss and math.isfinite(measures["approx_kl"]) and not math.isfinite(measures["policy_loss"]):
            raise losses.not_finite(self._custom_loss)
        # Weights that do not add up to 1 belong in the loss, and not in a mean such as the entropy.
        weight = measures.pop("weight", 1.0)
        return {name: value if name.endswith("loss") else value / weight for name, value in measures.items()}

    def _terms(self, batch: MicroBatch, logprobs: Tensor, entropy: Tensor) -> dict[str, Tensor]:
        """Each token's loss, and what else is measured."""
        algorithm = self._config.algorithm
        if batch.old_logprobs is None:
            batch.old_logprobs = logprobs.detach()
        old, advantages = batch.old_logprobs, batch.advantages
        loss, clipped = losses.clipped_loss(logprobs, old, advantages, algorithm.clip_low, algorithm.clip_high)
        if self._custom_loss:
            loss = losses.custom_loss(self._custom_loss, logprobs, old, entropy, advantages, batch.steps, algorithm)
        terms = {
            "policy_loss": loss,
            "clip_fraction": clipped,
            "approx_kl": old - logprobs.detach(),
            "entropy": entropy.detach(),
            "logprob_mismatch": (batch.sampled_logprobs - logprobs.detach()).abs(),
        }
        if batch.reference_logprobs is not None:
            terms["reference_kl"] = losses.kl_estimate(logprobs, batch.reference_logprobs, algorithm.kl_estimator)
            loss = loss + algorithm.kl_coef * terms["reference_kl"]
        if algorithm.entropy_coef:
            loss = loss - algorithm.entropy_coef * entropy
        if algorithm.loss_average == "constant":
            terms["weight"] = torch.ones_like(old)
        return {"loss": loss} | terms

    def _recompute_old_logprobs(self, batches: Sequence[Sequence[MicroBatch]]) -> None:
        """In bf16 a log-probability depends on its batch by enough to be clipped, so the rollout's will not do."""
        for batch in batches[0]:
            batch.old_logprobs = None
        with torch.no_grad():
            for batch, logprobs, _ in self._passes([batch for later in batches[1:] for batch in later]):
                batch.old_logprobs = logprobs
        self._sharded.reshard()

    def _passes(self, micro_batches: Sequence[MicroBatch]) -> Iterator[tuple[MicroBatch, Tensor, Tensor]]:
        for batch in micro_batches:
            activity.beat()
            yield batch, *self._sharded.evaluate(batch.records, self._config.rollout.temperature)

    def _micro_batch(self, rows: Sequence[tuple[Chunk, float, float]]) -> MicroBatch:
        def tensor(values: Sequence[object]) -> Tensor:
            return to_device(np.array(values, np.float32), self._sharded.device)

        chunks, advantages, weights = zip(*rows, strict=True)
        sampled = tensor([chunk.logprobs for chunk in chunks])
        records, steps = [chunk.record for chunk in chunks], tensor([chunk.steps for chunk in chunks])
        return MicroBatch(records, sampled, sampled, tensor(advantages), steps, tensor(weights))
