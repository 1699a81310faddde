"""train.record_groups: a page with some of a training step's episodes, and the advantages that the update gave them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vla_rl.algorithms.batch import Batch, Minibatch, Targets
from vla_rl.driver.job import PolicyJob
from vla_rl.episode import EpisodeSpec, Outcome
from vla_rl.reports.pages.timelines import Comparison, Track, write_timelines
from vla_rl.runs.loggers import never_fatal


def groups_to_record(job: PolicyJob, step: int) -> int:
    """`step` counts from 1."""
    train = job.config.train
    return train.record_groups if step == 1 or step % train.record_every == 0 else 0


def with_timelines(specs: Sequence[EpisodeSpec], count: int) -> list[EpisodeSpec]:
    """The first `count` of them are recorded."""
    return [*(replace(spec, timeline=True) for spec in specs[:count]), *specs[count:]]


def write_groups(job: PolicyJob, batch: Batch, step: int, count: int) -> None:
    """A dropped group is shown only if no kept one has taken its place."""
    with never_fatal(f"Writing the groups of step {step}"):
        kept, dropped = (
            sorted((group for group in groups if group[0].timeline), key=lambda group: group[0].spec.id)
            for groups in (batch.kept, batch.dropped)
        )
        minibatches = batch.minibatches() if batch.has_signal else []
        learnt = "" if batch.has_signal else "This step made no update."
        notes = [learnt] * len(kept) + ["The filter dropped this group, so it has no advantages."] * len(dropped)
        comparisons = [
            Comparison.of(job.suite, [_track(outcome, batch, minibatches) for outcome in group], note)
            for group, note in zip([*kept, *dropped][:count], notes, strict=False)
        ]
        about = (
            f"Training episodes of {job.folder.path.name} under {job.config.algorithm.name.upper()}, sampled at "
            f"temperature {job.config.rollout.temperature:g} before this step's update."
        )
        write_timelines(job.folder.recorded_groups(step), f"Step {step}", about, comparisons)


def _track(outcome: Outcome, batch: Batch, minibatches: Sequence[Minibatch]) -> Track:
    episode = outcome.spec.id
    advantages: dict[int, np.ndarray] = {}  # by chunk
    values: dict[int, np.ndarray] = {}
    for targets in (minibatch[episode] for minibatch in minibatches if episode in minibatch):
        if not isinstance(targets, Targets):
            targets = Targets(np.arange(len(outcome.chunks)), np.full((len(outcome.chunks), 1), targets))
        advantages.update(zip(targets.chunks.tolist(), targets.advantages, strict=True))
        if targets.values is not None:
            values.update(zip(targets.chunks.tolist(), targets.values, strict=True))
    assert outcome.timeline
    chunks = [
        chunk._replace(advantage=advantages.get(i), value=values.get(i))
        for i, chunk in enumerate(outcome.timeline.chunks)
    ]
    outcome = outcome._replace(timeline=outcome.timeline._replace(chunks=chunks))
    return Track(f"episode {episode}", outcome, reward=batch.rewards[episode])
