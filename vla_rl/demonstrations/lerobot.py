"""LeRobot's data sets: v2 has files for each episode, and v3 joins many episodes in a file."""

import bisect
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from vla_rl.config.files import read_json, read_record
from vla_rl.demonstrations.base import Episode
from vla_rl.demonstrations.parquet import Tables
from vla_rl.demonstrations.source import (
    INSTRUCTION_KEY,
    Known,
    LayoutError,
    Source,
    decode_image,
    fill_path,
    keep_open,
    read_lines,
    reading,
    state_keys,
)
from vla_rl.errors import InputError
from vla_rl.utils import limits

FORMAT_VERSION = 1
OWN_FILE = "meta/vla_rl.json"
SUCCESS = "next.success"
TASK_COLUMN = "vla_rl/task"  # of the table of episodes: an index into `Recorded.tasks`
_SUCCEEDED = f"stats/{SUCCESS}/max"


class Recorded(BaseModel):
    """Our own metadata in a data set that we write. Its frames are upright RGB, and precede their row's action."""

    format_version: int = FORMAT_VERSION
    platform: str
    gripper_dims: list[int]  # here 1 is open and 0 closed
    tasks: list[str]


class LeRobot(Source):
    where_instructions_are = "LeRobot's are in meta/tasks, or in a column of text such as language_instruction"

    def __init__(self, folder: Path, state: Sequence[str] | None, keep_failed: bool) -> None:
        self._folder, self._tables, self._videos = folder, Tables(), keep_open(_open_video)
        self._info = read_json(folder / "meta/info.json")
        version = self._info.get("codebase_version")
        if version not in ("v2.0", "v2.1", "v3.0"):
            raise InputError(f"{folder} is LeRobot {version}, and only v2.0 to v3.0 are supported. Convert it.")
        self.format, self.name, self._joined = f"LeRobot {version}", folder.name, version == "v3.0"
        if folder.parent.name == "snapshots":  # the Hub's cache: datasets--owner--name/snapshots/commit
            self.name = folder.parent.parent.name.rpartition("--")[2]
        with reading(folder / "meta/info.json"):
            self._fps = float(self._info["fps"])
            self._kinds = {key: feature["dtype"] for key, feature in self._info["features"].items()}
        self.cameras = [key for key, kind in self._kinds.items() if kind in ("image", "video") and "depth" not in key]
        numeric = [key for key, kind in self._kinds.items() if kind.startswith(("float", "int"))]
        action = next((key for key in ("action", "actions") if key in numeric), None)
        if action is None:
            raise InputError(f"{folder} has no feature called action, only {', '.join(self._kinds)}. Rename one.")
        state = state_keys(state, numeric, ("observation.state", "state"))
        self._columns = ("episode_index", action, *state)
        self.notes = [f"The state is {', '.join(state)}."] if state else []

        self._tasks: list[str] = []
        if (folder / OWN_FILE).exists():
            recorded = read_record(folder / OWN_FILE, Recorded, FORMAT_VERSION)
            self._tasks, self.converted_dims = recorded.tasks, recorded.gripper_dims
            conventions = ("turn_images", "swap_colors", "action_offset", "drop_noops")
            self.known = dict.fromkeys(conventions, Known(False, "vla-rl recorded it"))
        self._instructions, self._episodes = self._index_v3() if self._joined else self._index_v2()
        if not keep_failed and _SUCCEEDED in self._episodes:
            kept = self._episodes[_SUCCEEDED].astype(bool)
            self.failed = int((~kept).sum())
            self._episodes = {key: column[kept] for key, column in self._episodes.items()}

    def __len__(self) -> int:
        return len(self._episodes["length"])

    def where(self, index: int) -> str:
        return f"episode {self._episodes['episode_index'][index]} of {self._folder}"

    def read(self, index: int) -> Episode:
        entry = {key: column[index].item() for key, column in self._episodes.items()}
        file, start = self._rows_of(entry)
        with reading(file):
            numbers, actions, *state = self._tables.numbers(file, start, start + entry["length"], self._columns)
            if (numbers != entry["episode_index"]).any():
                raise ValueError(f"episode {entry['episode_index']} is not where the metadata says")
            instructions = self._texts(file, range(start, start + entry["length"])) or [""]
            if len(instructions) > 1:
                raise InputError(f"The task changes during {self.where(index)}. Split it into an episode for each.")
            task = self._tasks[entry[TASK_COLUMN]] if self._tasks and TASK_COLUMN in entry else instructions[0]

        def frames(camera: str, steps: Sequence[int]) -> list[np.ndarray]:
            if self._kinds[camera] == "video":
                return self._video_frames(entry, camera, steps)
            with reading(f"{camera} in {file}"):
                cells = self._tables.cells(file, [start + step for step in steps], camera)
                return [decode_image(cell["bytes"] or self._image_file(cell["path"]), file) for cell in cells]

        return Episode(task, instructions, actions, np.hstack(state) if state else None, frames)

    def _texts(self, file: Path, rows: range) -> list[str]:
        """The instructions of these rows: by task_index, or else from the first other usual column that has any."""
        names = self._tables.names(file)
        others = (name for name in names if INSTRUCTION_KEY.fullmatch(name.rpartition(".")[2]))
        for column in ["task_index"] * ("task_index" in names) + list(others):
            if column == "task_index" or column.startswith("annotation."):  # GR00T's are indices too
                values = self._tables.numbers(file, rows.start, rows.stop, (column,))[0].ravel().tolist()
                if unlisted := set(values) - self._instructions.keys():
                    raise LayoutError(f"meta/tasks does not list its {column} {min(unlisted)}")
                values = [self._instructions[number] for number in dict.fromkeys(values)]
            else:
                values = self._tables.cells(file, rows, column)
            if texts := list(dict.fromkeys(text for text in values if isinstance(text, str) and text.strip())):
                return texts
        return []

    def _image_file(self, name: str) -> bytes:
        return limits.read_limited(fill_path(self._folder, name), limits.JSON_BYTES)

    def _rows_of(self, entry: dict[str, Any]) -> tuple[Path, int]:
        if not self._joined:
            return self._episode_file("data_path", entry), 0
        place = bisect.bisect(self._file_starts, entry["start"]) - 1
        return self._files[place], entry["start"] - self._file_starts[place]

    def _episode_file(self, template: str, entry: dict[str, Any], **more: str) -> Path:
        number = entry["episode_index"]
        with reading(self._folder / "meta/info.json"):
            chunk = number // self._info["chunks_size"]
            return fill_path(self._folder, self._info[template], episode_chunk=chunk, episode_index=number, **more)

    def _video_frames(self, entry: dict[str, Any], camera: str, steps: Sequence[int]) -> list[np.ndarray]:
        with reading(self._folder / "meta"):
            if self._joined:
                place = {key: entry[f"videos/{camera}/{key}"] for key in ("chunk_index", "file_index")}
                file = fill_path(self._folder, self._info["video_path"], video_key=camera, **place)
                start = entry[f"videos/{camera}/from_timestamp"]
            else:
                file, start = self._episode_file("video_path", entry, video_key=camera), 0
        with reading(file):
            return self._videos(file).frames([start + step / self._fps for step in steps], self._fps)

    def _index_v2(self) -> tuple[dict[int, Any], dict[str, np.ndarray]]:
        instructions = dict(self._lines("tasks.jsonl", lambda line: (line["task_index"], line["task"])))
        lengths = dict(self._lines("episodes.jsonl", lambda line: (line["episode_index"], line["length"])))
        episodes = {"episode_index": np.array(list(lengths), int), "length": np.array(list(lengths.values()), int)}
        if SUCCESS in self._kinds and (self._folder / "meta/episodes_stats.jsonl").exists():
            best = self._lines("episodes_stats.jsonl", lambda line: (line["episode_index"], line["stats"][SUCCESS]))
            succeeded = {number: np.any(stats["max"]) for number, stats in best}
            episodes[_SUCCEEDED] = np.array([succeeded[number] for number in lengths], bool)
        return instructions, episodes

    def _lines(self, name: str, pick: Any) -> Iterator[Any]:
        with reading(file := self._folder / "meta" / name):
            for line in read_lines(file):
                yield pick(json.loads(line))

    def _index_v3(self) -> tuple[dict[int, Any], dict[str, np.ndarray]]:
        with reading(file := self._folder / "meta/tasks.parquet"):
            names = self._tables.names(file)
            text = "task" if "task" in names else "__index_level_0__"  # pandas' name for an index without one
            tasks = self._tables.read(file, ["task_index", text]).to_pydict()
            instructions = dict(zip(tasks["task_index"], tasks[text], strict=True))

        parts: dict[str, list[np.ndarray]] = {"episode_index": [], "length": []}
        for file in sorted(self._folder.glob("meta/episodes/*/*.parquet")):
            with reading(file):
                wanted = ("episode_index", "length", TASK_COLUMN, _SUCCEEDED)
                keys = tuple(key for key in self._tables.names(file) if key in wanted or key.startswith("videos/"))
                columns = self._tables.numbers(file, 0, self._tables.length(file), keys)
                for key, column in zip(keys, columns, strict=True):
                    parts.setdefault(key, []).append(column[:, 0])
        episodes = {key: np.concatenate(columns or [np.zeros(0, int)]) for key, columns in parts.items()}
        episodes["start"] = episodes["length"].cumsum() - episodes["length"]

        # As in lerobot, the files are read as one table. Some merged data sets name the wrong file in their metadata.
        self._files = sorted(self._folder.glob("data/*/*.parquet"))
        lengths = []
        for file in self._files:
            with reading(file):
                lengths.append(self._tables.length(file))
        self._file_starts = [0, *itertools.accumulate(lengths)]
        if sum(lengths) != episodes["length"].sum():
            raise InputError(
                f"{self._folder} has {sum(lengths):,} rows in data/, and {episodes['length'].sum():,} by "
                "meta/episodes/. Some files are missing, or left from another data set: copy it again."
            )
        return instructions, episodes


def _open_video(file: Path) -> Any:
    from vla_rl.demonstrations.video import Video  # FFmpeg's libraries are large, and PNG needs none

    return Video(file)
