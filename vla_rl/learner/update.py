"""The policy-gradient update on one rank. Any number of ranks and micro-batch size give one process's gradient."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms import losses
from vla_rl.algorithms.advantages import Estimator, broadcast
from vla_rl.algorithms.custom import Custom
from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import ResolvedConfig
from vla_rl.episode import Chunk, Trajectory
from vla_rl.errors import RunError
from vla_rl.learner.balancing import balance
from vla_rl.learner.compiling import keeping_no_activations
from vla_rl.learner.interface import UpdateProgress
from vla_rl.learner.micro_batches import MicroBatches, finish
from vla_rl.learner.reference import Reference
from vla_rl.learner.rollout.records import recall
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.policy import Policy
from vla_rl.sampling import Sampling
from vla_rl.utils import activity
from vla_rl.utils.copies import to_device

Minibatch = Sequence[tuple[Trajectory, float]]  # this rank's episodes, each with its advantage within its group
_LEARNING_COST = 3  # a forward and a backward pass together cost this many forward passes
_MAX_GAP = {"float32": 0.05, "bf16": 0.5}  # nats per token


class Row(NamedTuple):
    chunk: Chunk
    advantage: float
    target_return: float
    step_weight: float  # the weight in the loss of each of its actions

    def portable(self, policy: Policy) -> "Row":
        """For another rank, whose memory budget has no room for this record's cache."""
        [record] = recall([self.chunk.record])
        return self._replace(chunk=self.chunk._replace(record=policy.without_cache(record)))


@dataclass
class LocalBatch:
    """This rank's rows of a minibatch. The last is a filler of zero weight, for a micro-batch that is empty."""

    parts: list[slice]  # the micro-batches; every rank has the same number
    records: list[object]
    advantages: Tensor
    returns: Tensor
    steps: Tensor
    step_weights: Tensor
    sampled_logprobs: Tensor
    old_logprobs: Tensor
    reference_logprobs: Tensor
    old_is_pending: bool = False  # its next pass gives the old log-probabilities, since no weight has changed yet


class Update:
    def __init__(
        self,
        sharded: ShardedPolicy,
        config: ResolvedConfig,
        first: Checkpoint,
        on_policy: bool = False,
        estimator: Estimator = broadcast,
    ) -> None:
        """`first` is the checkpoint that the run began from. `on_policy` checks that the weights sampled each batch."""
        self._sharded, self._config, self._on_policy, self._estimator = sharded, config, on_policy, estimator
        self._sampling = Sampling(False, config.rollout.temperature, config.rollout.noise_correlation)
        train, (beta1, beta2) = config.train, config.train.betas
        self.optimizer = torch.optim.AdamW(
            sharded.parameters, lr=train.lr, betas=(beta1, beta2), weight_decay=train.weight_decay, fused=True
        )
        self.micro_batches = MicroBatches(sharded, config.train.micro_batch_chunks)
        self._custom_loss = Custom.of(config.algorithm, "loss")
        if self._custom_loss:
            shape = (first.executed_actions, first.platform.action_size)
            losses.try_custom_loss(self._custom_loss, config.algorithm, *shape)
        self._reference = Reference(sharded, first, config.seed) if config.algorithm.kl_coef else None

    def __call__(self, minibatches: Sequence[Minibatch], steps_done: int = 0) -> dict[str, float]:
        return finish(self.run(minibatches, steps_done))

    def run(
        self, minibatches: Sequence[Minibatch], steps_done: int
    ) -> Generator[UpdateProgress, None, dict[str, float]]:
        """One optimiser step for each minibatch, in each PPO epoch. `steps_done` counts training steps.

        It yields after each micro-batch, equally often on every rank. So the ranks can all pause or stop there.
        """
        lr = warmed_up(self._config.train.lr, steps_done, self._config.train.warmup_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        batches = [self.distribute(minibatch) for minibatch in minibatches]
        schedule, done, steps = batches * self._config.algorithm.passes, 0, []
        forward_only = self._to_recompute(batches) + (batches if self._reference else [])
        total = _count_parts(forward_only) + _LEARNING_COST * _count_parts(schedule)
        for _ in self.prepare(batches):
            yield UpdateProgress((done := done + 1) / total, weights_changed=False)
        for number, batch in enumerate(schedule):
            passes = self.accumulate(batch)
            for _ in batch.parts:
                next(passes)
                yield UpdateProgress((done := done + _LEARNING_COST) / total, weights_changed=number > 0)
            metrics = finish(passes)
            if number == 0 and self._on_policy:
                self._check_gap(metrics["logprob_mismatch"])
            norm = self._sharded.step(self.optimizer, metrics["loss"], self._config.train.max_grad_norm)
            if norm is not None:
                steps.append(metrics | {"grad_norm": norm})
        means = {name: fmean(step[name] for step in steps) for name in steps[0]} if steps else {}
        if steps:
            means["logprob_mismatch"] = steps[0]["logprob_mismatch"]  # later ones include the weights' change
        return means | {"lr": lr, "skipped": len(schedule) - len(steps)}

    def distribute(self, minibatch: Minibatch) -> LocalBatch:
        """Weighs each action among those of all ranks, and gives every rank the same number of chunks."""
        episodes, steps = self._sharded.reduce([len(minibatch), sum(trajectory.steps for trajectory, _ in minibatch)])
        average, horizon = self._config.algorithm.loss_average, self._config.env.max_steps
        episode_rows = []
        for trajectory, advantage in minibatch:
            weight = losses.action_weight(average, trajectory.steps, episodes, steps, horizon)
            columns = zip(trajectory.chunks, *self._estimator(trajectory, advantage), strict=True)
            episode_rows.append([Row(chunk, own, target, weight) for chunk, own, target in columns])
        # A group's first observations are equal, so in one micro-batch a policy can compute them once.
        rows = [row for own in episode_rows for row in own[:1]] + [row for own in episode_rows for row in own[1:]]
        rows = balance(rows, self._sharded.device, lambda row: row.portable(self._sharded.policy))
        # The filler has real data, since zero times NaN is not zero.
        filler = Row(Chunk(self._sharded.filler.record, self._sharded.filler.logprobs, 0.0, 1), 0.0, 0.0, 0.0)
        chunks, advantages, returns, weights = zip(*rows, filler, strict=True)
        sampled = self._tensor([chunk.logprobs for chunk in chunks])
        return LocalBatch(
            parts=self.micro_batches.split(len(rows)),
            records=[chunk.record for chunk in chunks],
            advantages=self._tensor(advantages),
            returns=self._tensor(returns),
            steps=self._tensor([chunk.steps for chunk in chunks]),
            step_weights=self._tensor(weights),
            sampled_logprobs=sampled,
            old_logprobs=sampled.clone(),
            reference_logprobs=sampled.clone(),
        )

    def prepare(self, batches: Sequence[LocalBatch]) -> Iterator[None]:
        """The passes without gradients, whose results hold for the whole update. Yields after each."""
        batches[0].old_is_pending = self._config.precision != "float32"
        if recomputed := self._to_recompute(batches):
            self._sharded.gather()
            for batch in recomputed:
                yield from self._fill(batch.old_logprobs, batch, self._sharded.policy, keeping_no_activations)
        if self._reference:
            with self._reference.gathered() as reference:
                for batch in batches:
                    yield from self._fill(batch.reference_logprobs, batch, reference, torch.no_grad)

    def accumulate(self, batch: LocalBatch) -> Generator[None, None, dict[str, float]]:
        """Accumulates the minibatch's gradient. Yields after each micro-batch, and returns the metrics."""
        filler = slice(len(batch.records) - 1, None)

        def sums(rows: slice, logprobs: Tensor, entropy: Tensor) -> dict[str, Tensor]:
            terms, steps, weights = self._terms(batch, rows, logprobs, entropy), batch.steps, batch.step_weights
            return {name: losses.weighted_sum(term, steps[rows], weights[rows]) for name, term in terms.items()}

        def loss(rows: slice) -> tuple[Tensor, Tensor]:
            rows = rows if rows.stop > rows.start else filler
            evaluation = self._sharded.policy.evaluate(recall(batch.records[rows]), self._sampling)
            found = sums(rows, evaluation.logprobs, evaluation.entropy)
            return found["loss"], torch.stack([value.detach() for value in found.values()])

        # A rank without rows may make no pass, and still has to report each metric.
        dummy = batch.sampled_logprobs[filler].clone().requires_grad_()
        zeros = sums(filler, dummy, -dummy)
        own = yield from self.micro_batches.backward(batch.parts, loss)
        totals = torch.stack(list(zeros.values())).detach() + own
        batch.old_is_pending = False
        metrics = dict(zip(zeros, self._sharded.reduce(totals), strict=True))
        if self._custom_loss and math.isfinite(metrics["approx_kl"]) and not math.isfinite(metrics["policy_loss"]):
            raise losses.not_finite(self._custom_loss)
        # Weights that do not add up to 1 belong in the loss, and not in a mean such as the entropy.
        weight = metrics.pop("weight", 1.0)
        return {name: value if name.endswith("loss") else value / weight for name, value in metrics.items()}

    def _check_gap(self, gap: float) -> None:
        """The weights are still the rollout's, so any gap beyond rounding makes the gradient wrong."""
        config = self._config
        limit = config.train.max_logprob_gap or _MAX_GAP[config.precision]
        if math.isfinite(gap) and gap > limit:
            raise RunError(
                f"At equal weights, the log-probabilities of the rollout and the update differ by {gap:.3g} nats per "
                f"token, and at most {limit:g} is allowed. The update was not applied. The policy's `act` and "
                "`evaluate` must agree: look for dropout or other noise, batch statistics, and a temperature that "
                "only one of them applies. Rounding causes it at a very low rollout.temperature or model.action_std; "
                "then raise those, set precision=float32, or raise train.max_logprob_gap."
            )

    def _terms(self, batch: LocalBatch, rows: slice, logprobs: Tensor, entropy: Tensor) -> dict[str, Tensor]:
        """Each token's loss and metrics."""
        algorithm = self._config.algorithm
        if batch.old_is_pending:
            batch.old_logprobs[rows] = logprobs.detach()
        old, advantages, steps = batch.old_logprobs[rows], batch.advantages[rows], batch.steps[rows]
        log_ratio = losses.log_ratios(logprobs, old, steps, algorithm.ratio)
        loss, clipped = losses.clipped_loss(log_ratio, advantages, algorithm.clip_low, algorithm.clip_high)
        if self._custom_loss:
            loss = losses.custom_loss(self._custom_loss, logprobs, old, entropy, advantages, steps, algorithm)
        terms = {
            "policy_loss": loss,
            "clip_fraction": clipped,
            "approx_kl": old - logprobs.detach(),
            "entropy": entropy.detach(),
            "logprob_mismatch": (batch.sampled_logprobs[rows] - logprobs.detach()).abs(),
        }
        if self._reference:
            terms["reference_kl"] = losses.kl_estimate(logprobs, batch.reference_logprobs[rows], algorithm.kl_estimator)
            loss = loss + algorithm.kl_coef * terms["reference_kl"]
        if algorithm.entropy_coef:
            loss = loss - algorithm.entropy_coef * entropy
        if algorithm.loss_average == "constant":
            terms["weight"] = torch.ones_like(old)
        return {"loss": loss} | terms

    def _to_recompute(self, batches: Sequence[LocalBatch]) -> list[LocalBatch]:
        """In float32 the rollout's log-probabilities are exact, and the first minibatch never needs a pass for them."""
        wanted = self._config.algorithm.old_logprobs == "recompute" and self._config.precision != "float32"
        return list(batches[1:]) if wanted else []

    def _fill(self, logprobs: Tensor, batch: LocalBatch, policy: Policy, mode: Callable[[], Any]) -> Iterator[None]:
        for rows in batch.parts:
            activity.beat()
            if records := recall(batch.records[rows]):
                with mode():
                    logprobs[rows] = policy.evaluate(records, self._sampling).logprobs.detach()
            yield

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return to_device(np.array(values, np.float32), self._sharded.device)


def warmed_up(lr: float, steps_done: int, warmup_steps: int) -> float:
    """It follows from the training step alone, so a resumed run has nothing to restore."""
    return lr * steps_done / warmup_steps if steps_done < warmup_steps else lr


def _count_parts(batches: Sequence[LocalBatch]) -> int:
    return sum(len(batch.parts) for batch in batches)
