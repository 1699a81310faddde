"""The suites of LIBERO-Pro and LIBERO-Plus, as the core sees them."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from vla_rl.config import roles
from vla_rl.config.schema import Config
from vla_rl.config.validation import UserPath
from vla_rl.errors import InputError, MachineError
from vla_rl.jobs import JobKind
from vla_rl.suite import Scene, Split
from vla_rl.utils.checks import Check

from .benchmark import task_names
from .catalogue import base_suite, open_fork
from .forks import Fork, ForkInstructions, MissingFile
from .plus import Plus
from .suite import LiberoSettings, LiberoSuite

_NAMED = 5  # the most tasks that an error lists


class VariantSettings(LiberoSettings):
    root: roles.Location[UserPath | None] = None
    """LIBERO-Pro and Plus: the folder with bddl_files/. Default: $LIBERO_PRO_ROOT, $LIBERO_PLUS_ROOT or a download."""
    instructions: roles.Env[ForkInstructions] = "intended"
    """LIBERO-Pro and Plus: the prompt: intended (what the task asks for), or file_name (as the forks' own code has)."""


class VariantSuite(LiberoSuite):
    settings_type = VariantSettings
    settings: VariantSettings
    _tasks: Fork  # type: ignore[assignment]
    expert_tasks: Sequence[int] = ()

    def _find_tasks(self) -> Sequence[str]:
        if self.settings.bddl:
            raise InputError(f"env.bddl would replace the tasks of {self.name}. Use it with {base_suite(self.name)}.")
        self._tasks = fork = self._open_fork()
        self._trials = fork.trials
        if isinstance(fork, Plus):  # a random shift would replace a task's own
            self.shift_kinds = ()
        return fork.names

    @classmethod
    def recipes(cls, name: str) -> dict[str, dict[str, Any]]:
        """With the checkpoint and the training settings of LIBERO's suite."""
        return {name: {"base": base_suite(name)}}

    def task_labels(self, task: int) -> dict[str, str]:
        return {"shift": self._tasks.kind(task)}

    def original(self, task: int) -> tuple[str, int]:
        return self.dataset, self._tasks.original(task)

    def trained_as(self, task: int) -> set[str]:
        """Training on its original task counts too, unless it has another goal."""
        original, own = task_names(self.dataset)[self._tasks.original(task)], self.qualified_name(task)
        return {own} if self._tasks.kind(task) == "task" else {own, original, f"{self.dataset}/{original}"}

    def env_task(self, task: int) -> int:
        return self._tasks.env_task(task)

    def scene(self, split: Split, task: int, trial: int) -> Scene:
        return self._with_shift(super().scene(split, task, trial), task)

    def held_out_scene(self, task: int, trial: int) -> Scene:
        return self._with_shift(super().held_out_scene(task, trial), task)

    def download(self, config: Config) -> Path:
        super().download(config)
        root = self._tasks.find_root(download=True)
        self._check_files(self._selected_tasks(config), download=True)
        return root

    def prepare(self, config: Config, download: bool) -> dict[str, Any]:
        found = super().prepare(config, download) | {"root": self._tasks.find_root(download)}
        self._check_files(self._selected_tasks(config), download)
        return found

    def prepare_scenes(self, config: Config, kind: JobKind) -> dict[str, Any]:
        if kind.learns_from_rollouts or not kind.scores:
            self._check_files(self.select_tasks(config.train.tasks), download=True)
        return {}

    def renderers_check(self, device: str, processes: int, thorough: bool) -> Check:
        plain = self.settings.model_dump(include=set(LiberoSettings.model_fields)) | {"suite": self.dataset}
        return LiberoSuite(LiberoSettings(**plain)).renderers_check(device, processes, thorough)

    @classmethod
    def installation_checks(cls) -> list[Check]:
        return []

    def protocols(self) -> dict[str, dict[str, Any]]:
        published = super().protocols()
        return published | {"fork": published["openvla"] | {"env.instructions": "file_name"}}

    def protocol(self, trials: int) -> dict[str, Any]:
        return super().protocol(trials) | {"instructions": self.settings.instructions}

    def content(self) -> dict[str, str]:
        found = super().content()
        with contextlib.suppress(InputError, OSError):
            found["task_files"] = self._tasks.digest_tasks()
            if added := self._tasks.digest_assets():  # some may be missing, if the scored tasks do not need them
                found["added_assets"] = added
        return found

    def _open_fork(self) -> Fork:
        return open_fork(self.name, self.settings.root, self.settings.assets, self.settings.instructions)

    def _selected_tasks(self, config: Config) -> set[int]:
        """An unset train.tasks adds none, since the job may only evaluate. `prepare_scenes` checks training's."""
        return {*self.select_tasks(config.eval.tasks), *self.select_tasks(config.train.tasks or [])}

    def _with_shift(self, scene: Scene, task: int) -> Scene:
        return Scene(scene.seed, scene.options | self._tasks.options(task))

    def _check_files(self, tasks: Collection[int], download: bool) -> None:
        """The fork's assets are large, so they are downloaded only if one of these tasks needs them."""
        missing, obstacle = self._missing_files(sorted(tasks)), ""
        if download and _has_asset(missing):
            try:
                self._tasks.fetch_assets(download=True)
                self._tasks = self._open_fork()
                missing = self._missing_files(missing)
            except ConnectionError as error:
                obstacle = f"The assets could not be downloaded: {error}"
        if missing:
            raise MachineError(self._explain(missing, obstacle))
        for states in filter(None, {self._tasks[task].states for task in tasks}):
            states.read()  # some copies of LIBERO-Pro have empty ones

    def _explain(self, missing: dict[int, Path | str], obstacle: str) -> str:
        fork, tasks = self._tasks, range(len(self.tasks))
        counts = ", ".join(f"{count} {kind}" for kind, count in Counter(map(fork.kind, missing)).items())
        lines = [f"{len(missing)} tasks of {self.name} lack a file ({counts}):"]
        lines += [f"  {task} {self.tasks[task]}: {file}" for task, file in list(missing.items())[:_NAMED]]
        lines += ["  ..."] * (len(missing) > _NAMED) + [obstacle] * bool(obstacle)
        if not _has_asset(missing):
            lines.append(f"{fork.root} is incomplete. Download the task files of {fork.title} again.")
        else:
            fix = "Run `vla-rl download RECIPE` on a machine with a network, or put"
            if fork.downloaded_assets:
                fix = f"The download in {fork.downloaded_assets[0]} lacks them. Delete it and download again, or put"
            lines.append(f"{fix} the assets of {fork.title} in {fork.root / 'assets'}.")
        if whole := sorted(set(map(fork.kind, tasks)) - set(map(fork.kind, self._missing_files(tasks)))):
            lines.append(f"To leave these tasks out, set eval.tasks=[{','.join(whole)}], and train.tasks likewise.")
        return "\n".join(lines)

    def _missing_files(self, tasks: Iterable[int]) -> dict[int, Path | str]:
        missing = {}
        for task in tasks:
            try:
                self._tasks[task]
            except MissingFile as error:
                missing[task] = error.file
        return missing


def _has_asset(missing: dict[int, Path | str]) -> bool:
    return any(str(file).startswith("assets/") for file in missing.values())
