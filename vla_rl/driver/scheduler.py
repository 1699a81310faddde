"""Assigns episodes to ranks."""

from collections.abc import Iterable

from vla_rl.episode import EpisodeSpec, FollowUp
from vla_rl.learner.interface import RolloutRequest


class Scheduler:
    """An episode's id decides its rank, which spreads each group, and so each minibatch, evenly over the ranks.

    With `rebalance`, a queued episode moves once some other rank has an idle env. That is not done for
    training episodes: uneven shares would slow the update more than they speed up the rollout.
    """

    def __init__(self, ranks: int, envs_per_rank: int, rebalance: bool) -> None:
        self._envs, self._rebalance = envs_per_rank, rebalance
        self._start: list[list[EpisodeSpec]] = [[] for _ in range(ranks)]
        self._forget: list[list[int]] = [[] for _ in range(ranks)]
        self._asked = [0] * ranks  # episodes that each rank was asked to give back, until it answers
        self.unfinished = [0] * ranks

    def submit(self, follow_up: FollowUp) -> None:
        for spec in follow_up.start:
            self._assign(spec, spec.id % len(self._start))
        for episode in follow_up.forget:
            self._forget[episode % len(self._start)].append(episode)

    def request(self, rank: int) -> RolloutRequest:
        queued = self.unfinished[rank] - self._envs
        if self._rebalance and queued > 0 and min(self.unfinished) < self._envs:
            idle = sum(max(self._envs - count, 0) for count in self.unfinished) - sum(self._asked)
            self._asked[rank] = max(min(queued, idle), 0)
        request = RolloutRequest(self._start[rank], self._forget[rank], self._asked[rank])
        self._start[rank], self._forget[rank] = [], []
        return request

    def acknowledge(self, rank: int, finished: int, given_back: Iterable[EpisodeSpec]) -> None:
        self.unfinished[rank] -= finished
        self._asked[rank] = 0
        for spec in given_back:
            self.unfinished[rank] -= 1
            self._assign(spec, self.unfinished.index(min(self.unfinished)))

    def _assign(self, spec: EpisodeSpec, rank: int) -> None:
        self._start[rank].append(spec)
        self.unfinished[rank] += 1
