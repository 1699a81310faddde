"""GRPO as the driver runs it: which groups each training step rolls out, and when nothing is left to learn."""

import itertools
from typing import Any

from pydantic import BaseModel

from vla_rl.algorithms.cutoff import Lengths, cut_off, updated_lengths
from vla_rl.algorithms.groups import Batch, sample_groups
from vla_rl.algorithms.stalling import Stall
from vla_rl.config.schema import Config
from vla_rl.errors import RunError
from vla_rl.suite import Suite, training_count
from vla_rl.utils import console


class State(BaseModel):
    """What GRPO carries from one training step to the next. It is saved with each checkpoint."""

    groups: int = 0  # sampled so far, which is the sampler's whole state
    stall: Stall = Stall()
    lengths: Lengths = {}


class GRPO:
    name = "GRPO"

    def __init__(self, config: Config, suite: Suite, saved: dict[str, Any], has_steps_left: bool) -> None:
        self._config, self.state = config, State.model_validate(saved)
        scenes, tasks = training_count(config, suite), suite.select_tasks(config.train.tasks)
        self._max_groups = config.train.epochs and config.train.epochs * len(tasks) * scenes
        groups = sample_groups(tasks, scenes, config.algorithm.group_size, config.seed)
        self._groups = itertools.islice(groups, self.state.groups, self._max_groups)
        if self._has_stalled and has_steps_left and not (self.state.stall.is_solved or self._is_out_of_scenes):
            self.state.stall = Stall()  # the user has been told, and may have fixed the cause

    def next_batch(self) -> Batch:
        return Batch(cut_off(self._groups, self.state.lengths, self._config.algorithm), self._config)

    def record(self, batch: Batch) -> None:
        """Call it after the training step that used `batch`."""
        self.state.groups += batch.num_sampled
        self.state.stall = self.state.stall.after(batch)
        self.state.lengths = updated_lengths(self.state.lengths, batch.outcomes)

    @property
    def is_finished(self) -> bool:
        return self._has_stalled or self._is_out_of_scenes

    @property
    def never_succeeds(self) -> bool:
        return self._has_stalled and not self.state.stall.successes

    def explain_end(self) -> None:
        """Raises if training stopped because the policy cannot learn."""
        if self._has_stalled and not self.state.stall.is_solved:
            raise RunError(self.state.stall.explain(self._config))
        if self._has_stalled:
            console.say(self.state.stall.explain(self._config))

    @property
    def _has_stalled(self) -> bool:
        return self.state.stall.steps >= self._config.train.patience

    @property
    def _is_out_of_scenes(self) -> bool:
        return bool(self._max_groups and self.state.groups >= self._max_groups)
