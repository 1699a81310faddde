"""Writes recordings as a LeRobot v3.0 data set, one episode at a time."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vla_rl.demonstrations.lerobot import OWN_FILE, SUCCESS, TASK_COLUMN, Recorded
from vla_rl.demonstrations.recordings import Recording
from vla_rl.demonstrations.source import decode_image, open_image
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform
from vla_rl.utils.disk import write_whole
from vla_rl.utils.limits import KIB, MIB

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
_EPISODES_PATH = f"meta/episodes/{_FILE}.parquet"
_CHUNK_FILES = 1000
_FILE_BYTES = 100 * MIB
_GROUP_BYTES = 128 * KIB  # a reader loads a whole row group for one frame, but keeps an index entry per group
_EPISODES_PER_FILE = 1000
# Every other frame is a key frame, as in lerobot, so that seeking is fast. No frame is delayed or reordered.
_H264 = {"g": "2", "crf": "18", "tune": "zerolatency"}
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])

Statistics = dict[str, np.ndarray]


def write_lerobot(
    folder: Path, recordings: Iterable[Recording], platform: RobotPlatform, fps: int, video: bool = False
) -> None:
    """Frames go into the Parquet files as they are, or into lossy MP4 files. meta/info.json is written last.

    What an earlier call left in the folder is replaced, and other files stay. A recording without steps is left out.
    """
    recordings = (recording for recording in recordings if len(recording.actions))
    first = next(recordings, None)
    if first is None:
        raise InputError(f"There is no episode to write to {folder}.")
    _clear(folder)
    with contextlib.ExitStack() as files:
        writer = _Writer(folder, _features(first, platform, fps, video), fps, files)
        for recording in itertools.chain([first], recordings):
            writer.add(recording._replace(actions=platform.of_data.convert(recording.actions, platform)))
    writer.finish(platform)


def _clear(folder: Path) -> None:
    """OWN_FILE is created first, so it distinguishes an interrupted write of ours from someone else's data."""
    patterns = [path.replace(_FILE, "chunk-*/file-*") for path in (_DATA_PATH, _VIDEO_PATH, _EPISODES_PATH)]
    old = [file for pattern in ("meta/info.json", *patterns) for file in folder.glob(pattern.format(video_key="*"))]
    if old and not (folder / OWN_FILE).exists():
        raise InputError(f"{folder} holds a data set that vla-rl did not write. Choose another folder.")
    for file in old:
        file.unlink()
    (folder / "meta").mkdir(exist_ok=True)
    (folder / OWN_FILE).touch()


def _features(first: Recording, platform: RobotPlatform, fps: int, video: bool) -> dict[str, dict[str, Any]]:
    def numbers(kind: str, size: int = 1) -> dict[str, Any]:
        return {"dtype": kind, "shape": [size], "names": None}

    features = {"action": numbers("float32", platform.action_size)}
    if first.proprio is not None and first.proprio.size:
        features["observation.state"] = numbers("float32", first.proprio.shape[1])
    for camera in (camera for camera in platform.cameras if camera in first.frames):
        if "/" in camera:
            raise InputError(f"LeRobot allows no slash in a camera's name. Rename {camera!r}.")
        width, height = open_image(first.frames[camera][0], camera).size
        axes = {"height": height, "width": width, "channels": 3}
        feature: dict[str, Any] = {"dtype": "image", "shape": list(axes.values()), "names": list(axes)}
        if video:
            pixels = "yuv444p" if height % 2 or width % 2 else "yuv420p"
            info = {**axes, "codec": "h264", "pix_fmt": pixels, "fps": fps}
            info = {f"video.{key}": value for key, value in info.items()}
            feature |= {"dtype": "video", "info": info | {"video.is_depth_map": False, "has_audio": False}}
        features[f"observation.images.{camera}"] = feature
    counters = {key: numbers("int64") for key in ("frame_index", "episode_index", "index", "task_index")}
    return features | {SUCCESS: numbers("bool"), "timestamp": numbers("float32")} | counters


def _file_indices(number: int) -> dict[str, int]:
    return {"chunk_index": number // _CHUNK_FILES, "file_index": number % _CHUNK_FILES}


def _new_file(folder: Path, template: str, number: int, **more: str) -> Path:
    file = folder / template.format(**_file_indices(number), **more)
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


class _Writer:
    def __init__(self, folder: Path, features: dict[str, Any], fps: int, files: contextlib.ExitStack) -> None:
        self._folder, self._features, self._fps = folder, features, fps
        self._rows = files.enter_context(contextlib.closing(_Rows(folder)))
        self._videos = {
            key: files.enter_context(contextlib.closing(_Videos(folder, key, feature["info"])))
            for key, feature in features.items()
            if feature["dtype"] == "video"
        }
        self._instructions: dict[str, int] = {}
        self._tasks: dict[str, int] = {}
        self._statistics: dict[str, Statistics] = {}
        self._entries: list[dict[str, Any]] = []
        self._episodes = self._frames = 0

    def add(self, recording: Recording) -> None:
        length = len(recording.actions)
        steps = np.arange(length)
        instruction = self._instructions.setdefault(recording.instruction, len(self._instructions))
        values: dict[str, Any] = {
            "action": recording.actions,
            "observation.state": recording.proprio,
            **{f"observation.images.{camera}": frames for camera, frames in recording.frames.items()},
            SUCCESS: (steps == length - 1) & bool(recording.success),
            "timestamp": steps / self._fps,
            "frame_index": steps,
            "episode_index": np.full(length, self._episodes),
            "index": self._frames + steps,
            "task_index": np.full(length, instruction),
        }
        entry = {
            "episode_index": self._episodes,
            "tasks": [recording.instruction],
            "length": length,
            "dataset_from_index": self._frames,
            "dataset_to_index": self._frames + length,
            TASK_COLUMN: self._tasks.setdefault(recording.task, len(self._tasks)),
        }
        columns = {}
        for key, feature in self._features.items():
            shape = feature["shape"]
            if values.get(key) is None or len(values[key]) != length:
                raise InputError(f"Episode {self._episodes} ({recording.task}) needs a {key} for each of its steps.")
            if feature["dtype"] in ("image", "video"):
                sample = decode_image(values[key][length // 2], key)
                if list(sample.shape) != shape:
                    raise InputError(f"{key} is {sample.shape} in {recording.task}, not {shape}. Record it separately.")
                entry |= self._add_statistics(key, sample.reshape(-1, 3, 1, 1) / 255, count=1)
                if key in self._videos:
                    entry |= self._videos[key].add(values[key])
                else:
                    columns[key] = pa.array([{"bytes": png, "path": None} for png in values[key]], _IMAGE)
            else:
                numbers = np.asarray(values[key], feature["dtype"]).reshape(length, *shape)
                if key in ("action", "observation.state", SUCCESS):
                    entry |= self._add_statistics(key, numbers.astype(float), count=length)
                flat = pa.array(numbers.ravel())
                columns[key] = flat if shape == [1] else pa.FixedSizeListArray.from_arrays(flat, shape[0])
        if len(self._entries) == _EPISODES_PER_FILE:
            self._write_entries()
        self._entries.append(entry | self._rows.add(pa.table(columns)))
        self._episodes, self._frames = self._episodes + 1, self._frames + length

    def _add_statistics(self, key: str, values: np.ndarray, count: int) -> dict[str, Any]:
        """An episode's statistics, which also go into the data set's. LeRobot's policies normalise with those."""
        new = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
        new["count"] = np.array([count])
        self._statistics[key] = _pooled(self._statistics[key], new) if key in self._statistics else new
        return {f"stats/{key}/{name}": value.tolist() for name, value in new.items()}

    def _write_entries(self) -> None:
        number = self._entries[0]["episode_index"] // _EPISODES_PER_FILE
        indices = {f"meta/episodes/{key}": value for key, value in _file_indices(number).items()}
        table = pa.Table.from_pylist([entry | indices for entry in self._entries])
        pq.write_table(table, _new_file(self._folder, _EPISODES_PATH, number))
        self._entries = []

    def finish(self, platform: RobotPlatform) -> None:
        self._write_entries()
        # lerobot reads the instructions as the index of a pandas table.
        columns = [("task_index", "int64", "int64"), ("task", "unicode", "object")]
        described = [{"name": n, "field_name": n, "pandas_type": p, "numpy_type": t} for n, p, t in columns]
        pandas = {"index_columns": ["task"], "column_indexes": [], "columns": described}
        tasks = {"task_index": list(self._instructions.values()), "task": list(self._instructions)}
        pq.write_table(pa.table(tasks, metadata={"pandas": json.dumps(pandas)}), self._folder / "meta/tasks.parquet")
        recorded = Recorded(platform=platform.name, gripper_dims=platform.gripper_dims, tasks=list(self._tasks))
        info = {
            "codebase_version": "v3.0",
            "robot_type": platform.name,
            "total_episodes": self._episodes,
            "total_frames": self._frames,
            "total_tasks": len(self._instructions),
            "chunks_size": _CHUNK_FILES,
            "data_files_size_in_mb": _FILE_BYTES // MIB,
            "video_files_size_in_mb": _FILE_BYTES // MIB,
            "fps": self._fps,
            "splits": {"train": f"0:{self._episodes}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self._videos else None,
            "features": self._features,
        }
        files = {"meta/stats.json": self._statistics, OWN_FILE: recorded.model_dump(), "meta/info.json": info}
        for name, content in files.items():
            write_whole(self._folder / name, json.dumps(content, indent=2, default=np.ndarray.tolist) + "\n")


def _pooled(a: Statistics, b: Statistics) -> Statistics:
    count = a["count"] + b["count"]
    weight, gap = b["count"].item() / count.item(), b["mean"] - a["mean"]
    variance = (1 - weight) * a["std"] ** 2 + weight * b["std"] ** 2 + weight * (1 - weight) * gap**2
    extremes = {"min": np.minimum(a["min"], b["min"]), "max": np.maximum(a["max"], b["max"])}
    return extremes | {"mean": a["mean"] + weight * gap, "std": np.sqrt(variance), "count": count}


class _Rows:
    """The files of data/. An episode is never split between two."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._number = folder, 0
        self._file: pq.ParquetWriter | None = None
        self._buffer: list[pa.Table] = []
        self._buffer_bytes = self._file_bytes = 0

    def add(self, rows: pa.Table) -> dict[str, int]:
        if self._file_bytes >= _FILE_BYTES:
            self.close()
            self._number, self._file_bytes = self._number + 1, 0
        self._buffer.append(rows)
        size = rows.get_total_buffer_size()
        self._buffer_bytes, self._file_bytes = self._buffer_bytes + size, self._file_bytes + size
        if self._buffer_bytes >= _GROUP_BYTES:
            self._flush()
        return {f"data/{key}": value for key, value in _file_indices(self._number).items()}

    def _flush(self) -> None:
        rows = pa.concat_tables(self._buffer).combine_chunks()
        groups = max(self._buffer_bytes // (4 * _GROUP_BYTES), 1)
        self._buffer, self._buffer_bytes = [], 0
        if self._file is None:
            file = _new_file(self._folder, _DATA_PATH, self._number)
            plain = {"compression": "none", "use_dictionary": False, "write_statistics": ["episode_index"]}
            self._file = pq.ParquetWriter(file, rows.schema, write_page_checksum=True, **plain)  # PNG is compressed
        self._file.write_table(rows, row_group_size=-(-len(rows) // groups))

    def close(self) -> None:
        if self._buffer:
            self._flush()
        if self._file is not None:
            self._file.close()
            self._file = None


class _Videos:
    """The MP4 files of one camera."""

    def __init__(self, folder: Path, key: str, info: dict[str, Any]) -> None:
        self._folder, self._key, self._info = folder, key, info
        self._number = -1
        self._container: Any = None
        self._frames = self._bytes = 0

    def add(self, frames: Sequence[bytes]) -> dict[str, Any]:
        import av

        fps = self._info["video.fps"]
        if self._container is None or self._bytes >= _FILE_BYTES:
            self.close()
            self._number, self._frames, self._bytes = self._number + 1, 0, 0
            file = _new_file(self._folder, _VIDEO_PATH, self._number, video_key=self._key)
            self._container = av.open(str(file), "w")
            self._stream = self._container.add_stream("h264", rate=fps, options=_H264)
            for name in ("width", "height", "pix_fmt"):
                setattr(self._stream, name, self._info[f"video.{name}"])
        start = self._frames
        for png in frames:
            frame = av.VideoFrame.from_ndarray(decode_image(png, self._key), format="rgb24")
            frame.pts, self._frames = self._frames, self._frames + 1
            packets = self._stream.encode(frame)
            self._bytes += sum(packet.size for packet in packets)
            self._container.mux(packets)
        indices = _file_indices(self._number) | {"from_timestamp": start / fps, "to_timestamp": self._frames / fps}
        return {f"videos/{self._key}/{key}": value for key, value in indices.items()}

    def close(self) -> None:
        if self._container is not None:
            container, self._container = self._container, None
            with container:
                container.mux(self._stream.encode())
