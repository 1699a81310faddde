"""Which groups a step plays, and which of them make its batch."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median

import numpy as np
from pydantic import BaseModel

from vla_rl.config.schema import Config
from vla_rl.rollout.trajectory import Outcome, Reaction
from vla_rl.suite import EpisodeSpec
from vla_rl.training.scoring import Scorer

Group = list[EpisodeSpec]


def sample_groups(tasks: Sequence[int], scenes: int, size: int, seed: int) -> Iterator[Group]:
    """Every training scene once an epoch, in a new order each epoch, for ever."""
    numbers = itertools.count()
    for epoch in itertools.count():
        for drawn in np.random.default_rng([seed, epoch]).permutation(len(tasks) * scenes):
            trial, task = divmod(int(drawn), len(tasks))
            first = next(numbers) * size
            # The final 1 keeps these seeds apart from the epochs'.
            yield [EpisodeSpec(i, "train", tasks[task], trial, (seed, i, 1)) for i in range(first, first + size)]


class Experience(BaseModel):
    lengths: dict[int, list[int]] = {}  # of each task's latest successes
    scenes: dict[str, float] = {}  # running success rates
    mixed: dict[int, list[bool]] = {}  # whether each task's latest new scenes were

    def after(self, batch: "Batch") -> "Experience":
        new = self.model_copy(deep=True)
        for group in sorted(batch.kept + batch.dropped, key=lambda group: group[0].spec.id):
            spec, rate = group[0].spec, fmean(o.success for o in group)
            shared = group[0].saved[1] if group[0].saved else 0
            lengths = [o.steps + shared for o in group if o.success]
            new.lengths[spec.task] = (new.lengths.get(spec.task, []) + lengths)[-32:]
            scene = f"{spec.task} {spec.trial}"
            if scene not in new.scenes:
                new.mixed[spec.task] = [*new.mixed.get(spec.task, []), 0 < rate < 1][-16:]
            new.scenes[scene] = 0.3 * new.scenes.get(scene, rate) + 0.7 * rate
        return new

    def plan(self, sampler: Iterator[Group], config: Config) -> Iterator[Group]:
        algorithm, size = config.algorithm, config.algorithm.group_size
        chances = {scene: 1 - rate**size - (1 - rate) ** size for scene, rate in self.scenes.items()}
        best = sorted(chances, key=lambda scene: -chances[scene])
        for group in sampler:
            rng, changes = np.random.default_rng([config.seed, group[0].id, 3]), {}
            fresh = fmean([True, False, *self.mixed.get(group[0].task, [])])
            if best and chances[best[0]] > fresh and rng.random() < algorithm.revisit:
                changes["task"], changes["trial"] = map(int, best.pop(0).split())
            lengths = self.lengths.get(changes.get("task", group[0].task), [])
            if algorithm.cutoff and len(lengths) >= 4:
                changes["cutoff"] = int(np.ceil(algorithm.cutoff * median(lengths)))
            group = [replace(spec, **changes) for spec in group]
            if algorithm.branch and lengths:
                group[0] = replace(group[0], save_at=4 * int(rng.integers(np.ceil(median(lengths) / 4))))
            yield group


class Batch:
    """One step's groups.

    A group starts only in place of a dropped one. So every group that is played is judged, and the batch is the
    sampler's first groups that pass, whichever finished first. Keeping the quickest would favour short episodes.
    """

    def __init__(self, sampler: Iterator[Group], config: Config) -> None:
        self._algorithm, self._wanted = config.algorithm, config.train.groups
        self._sampler = itertools.islice(sampler, self._wanted + int(config.train.top_up * self._wanted))
        self._unfinished: dict[int, list[Outcome]] = defaultdict(list)
        self._scorer = Scorer(config.algorithm, config.env.max_steps)
        self._rest: dict[int, Group] = {}
        self._advantages: dict[int, float] = {}  # of kept episodes, by id
        self.rewards: dict[int, float] = {}  # as the advantage sees them; of dropped episodes too, by id
        self.has_signal = False  # some advantage is not zero
        self.kept: list[list[Outcome]] = []
        self.dropped: list[list[Outcome]] = []
        self.skipped: list[Outcome] = []  # one for each group whose scene cannot be played
        self.faulted: list[Outcome] = []  # one for each group with an episode that was given up

    def first_episodes(self) -> list[EpisodeSpec]:
        return [spec for group in itertools.islice(self._sampler, self._wanted) for spec in self._begin(group)]

    def _begin(self, group: Group) -> Group:
        first = 1 if group and group[0].save_at else self._algorithm.probe or len(group)
        if group[first:]:
            self._rest[group[0].id // len(group)] = group[first:]
        return group[:first]

    def add(self, outcome: Outcome) -> Reaction:
        algorithm, number = self._algorithm, outcome.spec.id // self._algorithm.group_size
        self._unfinished[number].append(outcome)
        so_far, rest = self._unfinished[number], self._rest.get(number, [])
        if len(so_far) + len(rest) < algorithm.group_size:
            return Reaction()
        if self._rest.pop(number, None) and (len(so_far) == 1 or self._promises(so_far)):
            return Reaction([replace(spec, saved=outcome.saved) for spec in rest])
        group = sorted(self._unfinished.pop(number), key=lambda episode: episode.spec.id)
        if faulted := [episode for episode in group if episode.fault]:
            self.faulted.append(faulted[0])
        elif skipped := [episode for episode in group if episode.skipped]:
            self.skipped.append(skipped[0])
        elif self._judge(group):
            self.kept.append(group)
            return Reaction()
        else:
            self.dropped.append(group)
        return Reaction(start=self._begin(next(self._sampler, [])), forget=[episode.spec.id for episode in group])

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for group in self.kept + self.dropped for outcome in group]

    @property
    def drawn(self) -> int:
        return len(self.kept) + len(self.dropped) + len(self.skipped) + len(self.faulted)

    @property
    def dropped_signal(self) -> bool:
        """The filter, which sees only successes, dropped a group whose rewards differ."""
        return any(len({self.rewards[outcome.spec.id] for outcome in group}) > 1 for group in self.dropped)

    def minibatches(self, episodes: int) -> list[dict[int, float]]:
        """Advantages by episode id, in the sampler's order. The last minibatch may be short."""
        advantages = sorted(self._advantages.items())
        return [dict(advantages[start : start + episodes]) for start in range(0, len(advantages), episodes)]

    def _ranks(self, group: list[Outcome]) -> bool:
        differ = len({outcome.steps for outcome in group}) > 1
        return self._algorithm.rank_by_length and differ and all(outcome.success for outcome in group)

    def _promises(self, group: list[Outcome]) -> bool:
        return self._ranks(group) or len({outcome.success for outcome in group}) > 1

    def _judge(self, group: list[Outcome]) -> bool:
        """Scores a group, and says whether the filter keeps it."""
        ids, rewards = [outcome.spec.id for outcome in group], [self._scorer.reward(outcome) for outcome in group]
        self.rewards.update(zip(ids, rewards, strict=True))
        if self._ranks(group):
            rewards = [-float(outcome.steps) for outcome in group]
        elif not self._scorer.keeps([outcome.success for outcome in group]):
            return False
        advantages = self._scorer.advantages(group, rewards)
        self._advantages.update(zip(ids, advantages.tolist(), strict=True))
        self.has_signal |= self._scorer.teaches(rewards, advantages)
        return True
