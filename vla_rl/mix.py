"""Several suites of one robot, as one suite. Its tasks are theirs, in order, and each behaves as in its own suite."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import gymnasium
import numpy as np

from vla_rl.config.mixing import MixSettings, combine, with_env
from vla_rl.config.schema import Config
from vla_rl.config.tasks import Groups
from vla_rl.errors import InputError
from vla_rl.jobs import JobKind
from vla_rl.suite import AnyConfig, Scene, Shift, Split, Suite
from vla_rl.utils.checks import Check

T = TypeVar("T")


class Mix(Suite):
    """Published protocols are not combined here: `protocols/naming.py` asks each member."""

    settings: MixSettings

    def __init__(self, settings: MixSettings, members: Sequence[Suite]) -> None:
        super().__init__(settings)
        self._members, self._names = members, [member.short_name for member in members]
        self._check_compatible()
        self._places = [(member, task) for member in members for task in range(len(member.tasks))]
        firsts = itertools.accumulate((len(member.tasks) for member in members), initial=0)
        self._first = dict(zip(members, firsts, strict=False))
        self._made_by = weakref.WeakKeyDictionary[gymnasium.Env, Suite]()

        uses = Counter(task for member in members for task in member.tasks)
        self.tasks = [
            task if uses[task] == 1 else f"{name}/{task}" for name, member in self._named() for task in member.tasks
        ]
        self.platform = members[0].platform
        self.default_max_steps = max(member.default_max_steps for member in members)
        self.envs_per_actor = min(member.envs_per_actor for member in members)
        self.actor_memory_gib = max(member.actor_memory_gib for member in members)
        self.actor_gpu_gib = max(member.actor_gpu_gib for member in members)
        self.success_at_end = all(member.success_at_end for member in members)
        self.shift_kinds = tuple(k for k in members[0].shift_kinds if all(k in m.shift_kinds for m in members))
        self.robot_keys = tuple(_distinct(member.robot_keys for member in members))
        # A checkpoint may be run on one of the suites, so it saves only the values that all of them have.
        same = (key for key in _distinct(m.saved_keys for m in members) if len(self._values_of(key)) == 1)
        self.saved_keys = tuple(same)
        self.default_checkpoint = members[0].default_checkpoint

    # Members.

    @property
    def members(self) -> Sequence[Suite]:
        return self._members

    def locate(self, task: int) -> tuple[Suite, int]:
        return self._places[task]

    def config_of(self, member: Suite, config: AnyConfig) -> AnyConfig:
        place, first = self._members.index(member), self._first[member]

        def own_tasks(chosen: Sequence[str] | None) -> list[str] | None:
            tasks = (task - first for task in self.select_tasks(chosen))
            return None if chosen is None else [str(task) for task in tasks if 0 <= task < len(member.tasks)]

        def own(key: str, text: str | None) -> str | None:
            if text is None or len(values := text.split(",")) == 1:
                return text
            if len(values) != len(self._members):
                raise InputError(f"{key} has {len(values)} values. Give one, or one for each of {self._listed}.")
            return values[place].strip()

        changes: dict[str, dict[str, Any]] = {
            "model": {"unnorm_key": own("model.unnorm_key", config.model.unnorm_key)},
            "train": {"tasks": own_tasks(config.train.tasks), "weights": None},
            "eval": {"tasks": own_tasks(config.eval.tasks), "protocol": own("eval.protocol", config.eval.protocol)},
        }
        sections = {name: _changed(getattr(config, name), values) for name, values in changes.items()}
        values = dict(config) | sections | {"env": member.settings}
        return with_env(type(config), type(member.settings)).model_construct(config.model_fields_set, **values)

    def task_groups(self) -> Groups:
        """Also by suite, as in libero_goal, and by the index within a suite, as in libero_goal/3."""
        groups = dict(super().task_groups())
        for name, member in self._named():
            groups[name] = tasks = range(self._first[member], self._first[member] + len(member.tasks))
            groups |= {f"{name}/{index}": [task] for index, task in enumerate(tasks)}
        return groups

    # What concerns one task is its member's.

    def make_env(self, task: int, cameras: Sequence[str]) -> gymnasium.Env:
        member, index = self.locate(task)
        env = member.make_env(index, cameras)
        self._made_by[env] = member
        return env

    def expert(self, env: gymnasium.Env, rng: np.random.Generator) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
        return self._made_by[env].expert(env, rng)

    def env_task(self, task: int) -> int:
        member, index = self.locate(task)
        return self._first[member] + member.env_task(index)

    def scene(self, split: Split, task: int, trial: int) -> Scene:
        member, index = self.locate(task)
        return member.scene(split, index, trial)

    def held_out_scene(self, task: int, trial: int) -> Scene:
        member, index = self.locate(task)
        return member.held_out_scene(index, trial)

    def demonstration_scene(self, task: int, trial: int) -> Scene:
        member, index = self.locate(task)
        return member.demonstration_scene(index, trial)

    def shifted(self, scene: Scene, task: int, shift: Shift) -> Scene:
        member, index = self.locate(task)
        return member.shifted(scene, index, shift)

    def horizon(self, task: int) -> int:
        member, index = self.locate(task)
        return member.horizon(index)

    def original(self, task: int) -> tuple[str, int] | None:
        member, index = self.locate(task)
        return member.original(index)

    def qualified_name(self, task: int) -> str:
        member, index = self.locate(task)
        return member.qualified_name(index)

    def trained_as(self, task: int) -> set[str]:
        member, index = self.locate(task)
        return member.trained_as(index)

    def task_labels(self, task: int) -> dict[str, str]:
        member, index = self.locate(task)
        return {"suite": member.title or member.short_name} | member.task_labels(index)

    # What concerns all tasks is combined.

    @property
    def max_steps(self) -> int:
        return max(member.max_steps for member in self._members)

    @property
    def grippers(self) -> Sequence[int]:
        return _distinct(member.grippers for member in self._members)

    @property
    def spare_scenes(self) -> int:
        return min(member.spare_scenes for member in self._members)

    @property
    def expert_tasks(self) -> Sequence[int]:
        return [self._first[member] + task for member in self._members for task in member.expert_tasks]

    def scene_count(self, split: Split) -> int | None:
        """The smallest. A task's own is its member's."""
        counts = (m.scene_count(split) or (split == "train" and m.settings.train_scenes) for m in self._members)
        return min(filter(None, counts), default=None)

    def fit_trials(self, wanted: int) -> int:
        return max(member.fit_trials(wanted) for member in self._members)

    def actor_environment(self) -> dict[str, str]:
        found: dict[str, tuple[str, str]] = {}
        for name, member in self._named():
            for variable, value in member.actor_environment().items():
                other, its_value = found.setdefault(variable, (name, value))
                if its_value != value:
                    raise InputError(
                        f"The simulators of {other} and {name} cannot share an env actor: one needs "
                        f"{variable}={its_value}, and the other {variable}={value}. Run one job for each."
                    )
        return {variable: value for variable, (_, value) in found.items()}

    def defaults(self, device: str) -> dict[str, Any]:
        return self._env_keys(member.defaults(device) for member in self._members)

    def download(self, config: Config) -> Path | None:
        folders = [member.download(self.config_of(member, config)) for member in self._members]
        return next(filter(None, folders), None)

    def prepare(self, config: Config, download: bool) -> dict[str, Any]:
        self.actor_environment()
        return self._env_keys(member.prepare(self.config_of(member, config), download) for member in self._members)

    def prepare_scenes(self, config: Config, kind: JobKind) -> dict[str, Any]:
        return self._env_keys(member.prepare_scenes(self.config_of(member, config), kind) for member in self._members)

    def graphics_check(self, device: str, thorough: bool) -> Check | None:
        """The first member's that has one. All render in the same processes."""
        return next(filter(None, (member.graphics_check(device, thorough) for member in self._members)), None)

    def renderers_check(self, device: str, processes: int, thorough: bool) -> Check | None:
        return next(filter(None, (m.renderers_check(device, processes, thorough) for m in self._members)), None)

    def protocol(self, trials: int) -> dict[str, Any]:
        protocols = [member.protocol(trials) for member in self._members]
        combined = {key: _one_or_each([own.get(key) for own in protocols]) for key in _distinct(protocols)}
        return combined | ({"task": ",".join(self._names)} if self._members[0].settings.has_one_task else {})

    def departures(self) -> list[str]:
        return _distinct(member.departures() for member in self._members)

    def warnings(self, trials: int) -> list[str]:
        return _distinct(member.warnings(trials) for member in self._members)

    def content(self) -> dict[str, str]:
        contents = [member.content() for member in self._members]
        return {key: ",".join(dict.fromkeys(own[key] for own in contents if key in own)) for key in _distinct(contents)}

    @property
    def _listed(self) -> str:
        return ", ".join(self._names)

    def _named(self) -> Iterable[tuple[str, Suite]]:
        return zip(self._names, self._members, strict=True)

    def _env_keys(self, of_members: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        return combine([member.settings for member in self._members], list(of_members))

    def _values_of(self, key: str) -> set[str]:
        return {repr(getattr(member.settings, key)) for member in self._members if hasattr(member.settings, key)}

    def _check_compatible(self) -> None:
        if len(set(self._names)) < len(self._names):
            raise InputError(f"{self._listed} has a name twice. To draw a suite more often, set train.weights.")
        first, ours = self._names[0], dict(self._members[0].platform)
        for name, member in self._named():
            theirs = dict(member.platform)
            if differing := [key for key in ours if key != "name" and ours[key] != theirs[key]]:
                key = differing[0]
                raise InputError(
                    f"{first} and {name} cannot share a job, since they have different robots: {ours['name']!r} has "
                    f"{key}={ours[key]}, and {theirs['name']!r} has {theirs[key]}. Run one job for each."
                )
        for key in _distinct(member.robot_keys for member in self._members):
            if len(self._values_of(key.removeprefix("env."))) > 1:
                raise InputError(f"{key} chooses the robot, and the suites of a job share one. Give it one value.")


def _changed(section: Any, values: Mapping[str, Any]) -> Any:
    """A key that keeps its value also stays unset, if it was."""
    return section.model_copy(update={key: value for key, value in values.items() if value != getattr(section, key)})


def _distinct(groups: Iterable[Iterable[T]]) -> list[T]:
    return list(dict.fromkeys(itertools.chain.from_iterable(groups)))


def _one_or_each(values: list[Any]) -> Any:
    return values[0] if all(value == values[0] for value in values) else values
