"""One pass over a data set before fine-tuning: the training and held-out episodes, and their statistics."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vla_rl.config.demos import DemoSettings
from vla_rl.config.schema import Config, SftSettings
from vla_rl.demonstrations import formats
from vla_rl.demonstrations.base import Demonstrations, LeftOut
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform
from vla_rl.utils.checks import Check, Finding

_QUANTILE_ROWS = 2_000_000  # with more steps than this, quantiles come from an evenly spaced sample
DEADLINE = 7 * 86_400  # seconds: in effect no limit, since a data set can be of any size


class DatasetStatistics(NamedTuple):
    name: str
    notes: Sequence[str]
    cameras: Sequence[str]
    tasks: int
    training: list[tuple[int, int]]  # each episode's index, and its number of steps at which a chunk starts
    held_out: list[tuple[int, int]]
    statistics: dict[str, Any]  # in the layout of OpenVLA's dataset_statistics.json
    sha256: str  # of the tasks, actions and states
    percentiles: dict[str, list[list[float]]]  # of "action" and "proprio": [101, size]
    warnings: Sequence[str] = ()
    robot: str | None = None  # as `Source.robot`
    suites: Mapping[int, int] | None = None  # in a mix: the place of each episode's suite

    def sizes(self) -> str:
        chunks = sum(starts for _, starts in self.training)
        trained = f"{len(self.training)} episodes of {self.tasks} tasks ({chunks} chunks)"
        return f"{self.name}, {trained}, and {len(self.held_out)} held out"

    def describe(self) -> str:
        return "\n  ".join([f"Demonstrations: {self.sizes()}", *self.notes])


def compute_in_subprocess(config: Config, platform: RobotPlatform) -> DatasetStatistics:
    """For `demos.path`. The driver thus never loads TensorFlow, and survives a crash in a decoder."""
    formats.check(config.demos)
    fix = f"`vla-rl data {config.demos.path}` shows what it holds."
    arguments = tuple(part.model_dump(mode="json") for part in (config.demos, config.sft, platform))
    finding = Check("demonstrations", f"{__name__}:_compute_for_parent", fix, arguments, deadline=DEADLINE).run()
    if finding.status != "ok":
        raise InputError(str(finding))
    return DatasetStatistics(*json.loads(finding.detail))


def _compute_for_parent(demos: dict[str, Any], sft: dict[str, Any], robot: dict[str, Any]) -> Finding:
    data = formats.open_demonstrations(DemoSettings(**demos), platform := RobotPlatform(**robot))
    statistics = compute_statistics(data, SftSettings(**sft), platform)
    return Finding("ok", json.dumps(statistics._replace(robot=data.source.robot)))


def compute_statistics(data: Demonstrations, sft: SftSettings, platform: RobotPlatform) -> DatasetStatistics:
    tasks, starts, digest = {}, {}, hashlib.sha256()
    left_out = LeftOut(data)
    tail = 0 if sft.pad_chunks else platform.chunk_length - 1
    for index in range(len(data)):
        episode = data[index]
        digest.update(repr((episode.task, episode.actions.shape)).encode() + episode.actions.tobytes())
        digest.update(b"" if episode.proprio is None else episode.proprio.tobytes())
        if not left_out.count(episode, shortest=tail + 1):
            tasks[index], starts[index] = episode.task, len(episode.actions) - tail
    left_out.check_some_are_kept()
    training, held_out = choose_episodes(tasks, sft.demos_per_task, sft.held_out)
    for camera in data.cameras:  # report a frame that cannot be decoded before the model loads
        data[training[0]].frames(camera, [0])
    statistics, percentiles = _summarize(data, training, sum(starts[index] + tail for index in training), platform)
    count = len({tasks[index] for index in training})
    notes = list(data.notes)
    if count > max(len(tasks) / 2, 1):
        notes.append(
            f"Its {len(tasks)} episodes have {count} different tasks or instructions. sft.demos_per_task "
            "applies to each of them, and a task's first episode is never held out."
        )
    parts = [(index, starts[index]) for index in training], [(index, starts[index]) for index in held_out]
    sha256, warnings = digest.hexdigest(), left_out.notes()
    return DatasetStatistics(data.name, notes, data.cameras, count, *parts, statistics, sha256, percentiles, warnings)


def choose_episodes(tasks: dict[int, str], per_task: int | None, fraction: float) -> tuple[list[int], list[int]]:
    """The training and the held-out episodes, given each one's task. A task's first episode is never held out."""
    seen: Counter[str] = Counter()
    spare = []
    for index, task in tasks.items():
        seen[task] += 1
        if seen[task] > (per_task or 1):
            spare.append(index)
    # The same for every seed, so that two runs' held-out losses are comparable.
    held_out = np.random.default_rng(0).permutation(spare)[: math.ceil(fraction * len(tasks))].tolist()
    return sorted(tasks.keys() - set(spare if per_task else held_out)), sorted(held_out)


def _summarize(
    data: Demonstrations, episodes: Sequence[int], steps: int, platform: RobotPlatform
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The statistics and the percentiles of these episodes, which have `steps` time steps in all."""
    stride = math.ceil(steps / _QUANTILE_ROWS)
    actions, proprio = _RunningStatistics(stride), _RunningStatistics(stride)
    for index in episodes:
        episode = data[index]
        actions.add(episode.actions)
        if episode.proprio is not None:
            proprio.add(episode.proprio)
    # As in OpenVLA, normalisation by quantiles leaves the gripper as it is.
    unscaled = platform.gripper_dims if platform.bounds == "quantiles" else []
    parts = {"action": actions} | ({"proprio": proprio} if proprio.count == steps else {})
    statistics: dict[str, Any] = {part: columns.summary() for part, columns in parts.items()}
    statistics["action"]["mask"] = [dim not in unscaled for dim in range(platform.action_size)]
    statistics |= {"num_transitions": steps, "num_trajectories": len(episodes)}
    return statistics, {part: columns.percentiles() for part, columns in parts.items()}


class _RunningStatistics:
    def __init__(self, stride: int) -> None:
        self._stride, self.count = stride, 0
        self._sample: list[np.ndarray] = []
        self._sums: Any = 0.0
        self._squares: Any = 0.0
        self._low: Any = np.inf
        self._high: Any = -np.inf

    def add(self, rows: np.ndarray) -> None:
        self._sample.append(rows[-self.count % self._stride :: self._stride].copy())
        self.count += len(rows)
        rows = rows.astype(np.float64)
        self._sums, self._squares = self._sums + rows.sum(0), self._squares + np.square(rows).sum(0)
        self._low, self._high = np.minimum(self._low, rows.min(0)), np.maximum(self._high, rows.max(0))

    def percentiles(self) -> list[list[float]]:
        return np.percentile(np.concatenate(self._sample), range(101), axis=0).tolist()

    def summary(self) -> dict[str, list[float]]:
        mean = self._sums / self.count
        std = np.sqrt(np.maximum(self._squares / self.count - mean**2, 0))
        q01, q99 = np.quantile(np.concatenate(self._sample), [0.01, 0.99], axis=0)
        columns = {"mean": mean, "std": std, "min": self._low, "max": self._high, "q01": q01, "q99": q99}
        return {name: values.tolist() for name, values in columns.items()}
