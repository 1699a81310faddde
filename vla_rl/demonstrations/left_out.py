"""Counts the episodes that are not trained on, by cause, so that none is dropped silently."""

from collections import Counter

from vla_rl.demonstrations.base import UNLABELLED, Demonstrations, Episode
from vla_rl.errors import InputError

_EMPTY = "have no step, or only no-ops. demos.drop_noops=false keeps those"


class LeftOut:
    def __init__(self, data: Demonstrations) -> None:
        self._data = data
        self._causes: Counter[str] = Counter()

    def count(self, episode: Episode, shortest: int = 1) -> bool:
        """Whether this episode is left out, given the minimum number of steps."""
        if len(episode.actions) >= shortest:
            return False
        short = f"are shorter than a chunk of {shortest} actions. sft.pad_chunks=true trains on them"
        self._causes[episode.left_out or (short if len(episode.actions) else _EMPTY)] += 1
        return True

    def notes(self) -> list[str]:
        total = len(self._data)
        return [f"Left out: {count:,} of {total:,} episodes, which {cause}." for cause, count in self._causes.items()]

    def check_some_are_kept(self) -> None:
        if self._causes.total() == len(self._data):
            place = [f"{self._data.where_instructions_are}."] * (UNLABELLED in self._causes)
            raise InputError(" ".join([f"{self._data.name} has no episode to learn from.", *self.notes(), *place]))
