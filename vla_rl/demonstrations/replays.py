"""What a data set holds for running its episodes again in the simulator: their scenes, and the executed actions."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from vla_rl.config.demos import DemoSettings
from vla_rl.demonstrations import formats
from vla_rl.demonstrations.recordings import Recording
from vla_rl.demonstrations.source import read_lines, reading
from vla_rl.errors import InputError, MachineError, unknown_version
from vla_rl.utils.disk import write_whole

FORMAT_VERSION = 1
FILE = "meta/vla_rl_replays.jsonl"


class Replay(NamedTuple):
    name: str  # for messages
    task: str
    trial: int  # of the training scenes
    actions: np.ndarray  # as the env takes them
    options: dict[str, Any]  # for `env.reset`, where the data has its own initial state


class _Line(BaseModel):
    """The data set's own actions will not do: they are rounded, and an expert's are its labels without the noise."""

    format_version: int = FORMAT_VERSION
    episode: NonNegativeInt
    task: str
    trial: NonNegativeInt
    actions: list[list[float]]


def write_replays(folder: Path, recordings: Iterable[Recording]) -> None:
    """Of the successes, beside the LeRobot data set that holds these recordings."""
    lines = (
        _Line(episode=index, task=recording.task, **recording.replay).model_dump_json() + "\n"
        for index, recording in enumerate(recordings)
        if recording.success and recording.replay
    )
    write_whole(folder / FILE, "".join(lines))


def read_replays(settings: DemoSettings) -> Iterator[Replay]:
    if settings.path and not settings.path.exists():  # a dry run may be for another machine
        raise MachineError(f"{settings.path} does not exist. Name a file or a folder of demonstrations.")
    kind, path, files = formats.check(settings)
    if kind == "lerobot" and (files[0] / FILE).exists():
        return _read_own(files[0])
    if kind == "hdf5":
        from vla_rl.demonstrations.hdf5_states import read_libero_replays

        return (Replay(*fields) for file in files for fields in read_libero_replays(file))
    raise InputError(
        f"{path} does not say which scene each episode began in, so a curriculum cannot replay it. Name a data set "
        f"that has {FILE}, which `vla-rl collect` writes, or LIBERO's .hdf5 files."
    )


def _read_own(folder: Path) -> Iterator[Replay]:
    with reading(file := folder / FILE):
        for line in map(_Line.model_validate_json, read_lines(file)):
            if line.format_version != FORMAT_VERSION:
                raise unknown_version(file)
            yield Replay(f"episode {line.episode} of {folder}", line.task, line.trial, np.array(line.actions), {})
