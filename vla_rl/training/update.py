"""GRPO's update, on one rank. The gradient is one process's, for any number of ranks and any micro-batch size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vla_rl.algorithms.losses import clipped_loss, weighted_sum
from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import Config
from vla_rl.rollout.trajectory import Chunk, Trajectory
from vla_rl.runtime import activity
from vla_rl.training.sharding import ShardedPolicy

Minibatch = Sequence[tuple[Trajectory, float]]  # this rank's episodes, with their advantages
_MEASURES = ("loss", "clip_fraction", "approx_kl", "entropy", "logprob_mismatch")


@dataclass
class MicroBatch:
    records: list[object]
    sampled_logprobs: Tensor
    old_logprobs: Tensor | None  # None: those of the very pass that needs them
    advantages: Tensor
    steps: Tensor
    step_weights: Tensor


class Update:
    def __init__(self, sharded: ShardedPolicy, config: Config, first: Checkpoint) -> None:
        """`first` is the checkpoint that the run began from."""
        self._sharded, self._config = sharded, config
        self.optimizer = torch.optim.AdamW(
            sharded.parameters, lr=config.train.lr, weight_decay=config.train.weight_decay, fused=True
        )

    def __call__(self, minibatches: Sequence[Minibatch]) -> dict[str, float]:
        """One optimiser step for each minibatch."""
        self._sharded.reshard()
        batches = [self.split(minibatch) for minibatch in minibatches]
        if self._config.precision != "float32":
            self._recompute_old_logprobs(batches)
        steps = []
        for micro_batches in batches:
            measures = self.accumulate(micro_batches)
            norm = self._sharded.step(self.optimizer, measures["loss"], self._config.train.max_grad_norm)
            if norm is not None:
                steps.append(measures | {"grad_norm": norm})
        means = {name: fmean(step[name] for step in steps) for name in steps[0]} if steps else {}
        if steps:
            means["logprob_mismatch"] = steps[0]["logprob_mismatch"]  # later, the weights have moved too
        return means | {"skipped": len(batches) - len(steps)}

    def split(self, minibatch: Minibatch) -> list[MicroBatch]:
        """Weighs each episode equally, and each action equally within it. Every rank gets as many micro-batches."""
        [episodes] = self._sharded.reduce([len(minibatch)])
        rows = [
            (chunk, advantage, weight)
            for trajectory, advantage in minibatch
            for weight in [1 / (trajectory.steps * episodes)]
            for chunk in trajectory.chunks
        ]
        size = self._config.train.micro_batch_chunks
        [most] = self._sharded.reduce([len(rows)], dist.ReduceOp.MAX)
        # A rank that has run out still joins the others' passes, with real data: zero times NaN is not zero.
        filler = [(Chunk(self._sharded.filler.record, self._sharded.filler.logprobs, 0.0, 0), 0.0, 0.0)]
        return [self._micro_batch(rows[start : start + size] or filler) for start in range(0, int(most), size)]

    def accumulate(self, micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
        """Leaves the minibatch's gradient on the parameters."""
        algorithm = self._config.algorithm
        totals = torch.zeros(len(_MEASURES), device=self._sharded.device)
        for batch, logprobs, entropy in self._passes(micro_batches):
            old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
            losses, clipped = clipped_loss(logprobs, old, batch.advantages, algorithm.clip_low, algorithm.clip_high)
            # FSDP averages gradients over the ranks, and the weights already divide by all of their episodes.
            (weighted_sum(losses, batch.steps, batch.step_weights) * dist.get_world_size()).backward()
            with torch.no_grad():
                measures = (losses, clipped, old - logprobs, entropy, (batch.sampled_logprobs - logprobs).abs())
                totals += torch.stack([weighted_sum(values, batch.steps, batch.step_weights) for values in measures])
        return dict(zip(_MEASURES, self._sharded.reduce(totals), strict=True))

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
            return torch.from_numpy(np.array(values, np.float32)).to(self._sharded.device)

        chunks, advantages, weights = zip(*rows, strict=True)
        sampled = tensor([chunk.logprobs for chunk in chunks])
        records, steps = [chunk.record for chunk in chunks], tensor([chunk.steps for chunk in chunks])
        return MicroBatch(records, sampled, sampled, tensor(advantages), steps, tensor(weights))
