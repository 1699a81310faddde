"""The data sets of several suites, as one. Episode i of the data set d out of n has the index i * n + d."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from vla_rl.config.demos import DemoSettings
from vla_rl.demonstrations.base import Demonstrations, Episode
from vla_rl.demonstrations.formats import open_demonstrations
from vla_rl.demonstrations.statistics import DatasetStatistics
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform


class Joined:
    """Its cameras have the names that the first data set gives them."""

    def __init__(self, parts: Sequence[Demonstrations]) -> None:
        self._parts, self.cameras = parts, parts[0].cameras
        self.name, self.was_jpeg = " and ".join(part.name for part in parts), all(part.was_jpeg for part in parts)
        self.where_instructions_are = parts[0].where_instructions_are
        self.notes: list[str] = []

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __getitem__(self, index: int) -> Episode:
        part = self._parts[index % len(self._parts)]
        episode, own = part[index // len(self._parts)], dict(zip(self.cameras, part.cameras, strict=False))
        return replace(episode, frames=lambda camera, steps: episode.frames(own[camera], steps))


def open_all(settings: DemoSettings, platform: RobotPlatform) -> Demonstrations:
    parts = [open_demonstrations(part, platform) for part in settings.parts()]
    return parts[0] if len(parts) == 1 else Joined(parts)


def join_statistics(parts: Sequence[DatasetStatistics]) -> DatasetStatistics:
    """The result has no normalisation statistics, since each part has its own."""
    if len(robots := {part.robot for part in parts} - {None}) > 1:
        raise InputError(f"The data sets are of different robots: {sorted(map(str, robots))}. A job has only one.")

    def joined(episodes: str) -> list[tuple[int, int]]:
        return [(i * len(parts) + d, starts) for d, part in enumerate(parts) for i, starts in getattr(part, episodes)]

    training, held_out = joined("training"), joined("held_out")
    return DatasetStatistics(
        name=" and ".join(part.name for part in parts),
        notes=[f"{part.name}: {note}" for part in parts for note in part.notes],
        cameras=parts[0].cameras,
        tasks=sum(part.tasks for part in parts),
        training=training,
        held_out=held_out,
        statistics={},
        sha256=hashlib.sha256("".join(part.sha256 for part in parts).encode()).hexdigest(),
        percentiles={},
        warnings=[f"{part.name}: {warning}" for part in parts for warning in part.warnings],
        robot=next(iter(robots), None),
        suites={index: index % len(parts) for index, _ in training + held_out},
    )
