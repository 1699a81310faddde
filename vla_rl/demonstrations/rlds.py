"""RLDS, as tensorflow_datasets writes it: shards of records, each a whole episode."""

import bisect
import contextlib
import functools
import itertools
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.config.files import read_json
from vla_rl.demonstrations.base import FAILED, Episode
from vla_rl.demonstrations.source import (
    INSTRUCTION_KEY,
    Known,
    LayoutError,
    Source,
    check_bytes,
    fill_path,
    keep_open,
    open_image,
    reading,
    state_keys,
)
from vla_rl.errors import InputError, unknown
from vla_rl.platforms import LIBERO
from vla_rl.utils import limits

_OBS = "steps/observation/"
_LANGUAGE = "language_instruction"
_INSTRUCTIONS = (f"steps/{_LANGUAGE}", f"{_OBS}natural_{_LANGUAGE}", f"{_OBS}{_LANGUAGE}")
_CODED_LENGTH = 512  # Language-Table stores the bytes of an instruction as this many integers
_SUCCESS = "episode_metadata/success"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_FRAMING = 16  # bytes around a record: its length and two checksums


class RLDS(Source):
    format = "RLDS"
    where_instructions_are = "In RLDS they are text under a key such as steps/language_instruction"

    def __init__(self, folder: Path, split: str, state: Sequence[str] | None, keep_failed: bool) -> None:
        # OpenVLA names the statistics after the folder. The shards use the name in dataset_info.json.
        self.name = folder.parent.name if re.fullmatch(r"\d+\.\d+\.\d+", folder.name) else folder.name
        with reading(folder / "dataset_info.json"):
            self._shards, lengths = _shards(folder, split)
        self._starts = [0, *itertools.accumulate(lengths)]
        self._offsets: dict[int, list[int]] = {}
        for shard in self._shards:
            with reading(shard):
                limits.refuse_lfs_pointer(shard)
        with reading(folder / "features.json"):
            self._features = dict(_leaves(read_json(folder / "features.json")))
            observed = {key.removeprefix(_OBS): kind for key, kind in self._features.items() if key.startswith(_OBS)}
            images = {key: kind["image"] for key, kind in observed.items() if "image" in kind}
            self.cameras = sorted(key for key, image in images.items() if _shape(image)[-1:] == [3])
        self.was_jpeg = all(images[key].get("encodingFormat") == "jpeg" for key in self.cameras)
        if "tensor" not in self._features.get("steps/action", {}):
            parts = [key for key in self._features if key.startswith("steps/action")]
            found = f"its action is split into parts ({', '.join(parts)})" if parts else "it has no steps/action"
            raise InputError(f"{folder} cannot be read, since {found}. Write it with one array as steps/action.")
        numeric = [key for key, kind in observed.items() if "tensor" in kind]
        self._state = [_OBS + key for key in state_keys(state, numeric, ("state", "proprio"))]
        self.notes = [f"The state is {', '.join(self._state)}."] if self._state else []
        self._keep_failed = keep_failed
        others = sorted(key for key in self._features if INSTRUCTION_KEY.fullmatch(key.rpartition("/")[2]))
        self._instruction_keys = [_INSTRUCTIONS, *((key,) for key in others if key not in _INSTRUCTIONS)]
        if re.fullmatch(r"libero_\w+_no_noops", self.name):
            self.platform = LIBERO
            self.known = {"turn_images": Known(False, "OpenVLA's LIBERO sets are already rotated")}
        self._open = keep_open(_open_shard)

    def __len__(self) -> int:
        return self._starts[-1]

    def where(self, index: int) -> str:
        shard, record = self._locate(index)
        return f"record {record} of {self._shards[shard]}"

    def read(self, index: int) -> Episode:
        tf, where = _tensorflow(), self.where(index)
        shard, record = self._locate(index)
        with reading(self._shards[shard]):
            if shard not in self._offsets:
                self._offsets[shard] = _offsets(self._shards[shard], self._starts[shard + 1] - self._starts[shard])
        with reading(where):
            content, _ = self._open(self._shards[shard]).read(self._offsets[shard][record])
            values = tf.train.Example.FromString(content).features.feature
            actions = self._matrix(values, "steps/action")
            state = np.hstack([self._matrix(values, key) for key in self._state]) if self._state else None
            instructions = self._instructions(values, where) or [""]
        length = len(actions)
        # Found only now, since opening cannot read every record.
        failed = not self._keep_failed and _SUCCESS in values and list(values[_SUCCESS].int64_list.value) == [0]

        def frames(camera: str, steps: Sequence[int]) -> list[np.ndarray]:
            with reading(where):
                files = values[_OBS + camera].bytes_list.value
                if len(files) != length:
                    raise LayoutError(f"{camera} has {len(files)} frames for {length} steps")
                return [_decode(files[step], where) for step in steps]

        task = instructions[0] if len(instructions) == 1 else self.name
        return Episode(task, instructions, actions, state, frames, FAILED if failed else None)

    def _instructions(self, values: Any, where: str) -> list[str]:
        """From the first of the usual keys that has any."""
        for keys in self._instruction_keys:
            stored = {key: self._texts(values, key) for key in keys}
            if any(len(texts) > 1 and not self._is_list(key) for key, texts in stored.items()):
                raise InputError(f"The task changes during {where}. Split it into an episode for each.")
            if instructions := list(dict.fromkeys(itertools.chain(*stored.values()))):
                return instructions
        return []

    def _is_list(self, key: str) -> bool:
        feature = self._features.get(key, {})
        return "sequence" in feature or bool(_shape(feature.get("tensor", {})))

    def _texts(self, values: Any, key: str) -> list[str]:
        """The distinct ones that are not blank."""
        tensor, names = self._features.get(key, {}).get("tensor", {}), (key, f"{key}/ragged_flat_values")
        if tensor.get("encoding", "none") != "none":
            return []
        texts = [text for name in names if name in values for text in values[name].bytes_list.value]
        if tensor.get("dtype") == "int32" and _shape(tensor) == [_CODED_LENGTH] and key in values:
            codes = np.reshape(values[key].int64_list.value, (-1, _CODED_LENGTH))
            texts = [row.astype(np.uint8).tobytes().rstrip(b"\0") for row in codes] if codes.max() < 256 else []
        return [text.decode() for text in dict.fromkeys(texts) if text.strip()]

    def _locate(self, index: int) -> tuple[int, int]:
        shard = bisect.bisect(self._starts, index) - 1
        return shard, index - self._starts[shard]

    def _matrix(self, values: Any, key: str) -> np.ndarray:
        tensor = self._features[key]["tensor"]
        if tensor.get("encoding", "none") != "none":
            raise InputError(f"{key} of {self.name} has the encoding {tensor['encoding']}. Write it without one.")
        if key not in values:
            raise LayoutError(f"it has no {key}")
        numbers = values[key].float_list.value or values[key].int64_list.value
        size = int(np.prod(_shape(tensor)))
        if size < 1 or len(numbers) % size:
            raise LayoutError(f"{key} does not have one fixed size in every step")
        return np.array(numbers, np.float32).reshape(-1, size)


@functools.cache
def _tensorflow() -> Any:
    """It only reads and decodes here: it gets no GPU, and one thread."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # otherwise it prints a notice
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # the caller's own program has already initialised it
        tf.config.set_visible_devices([], "GPU")
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.threading.set_intra_op_parallelism_threads(1)
    return tf


def _open_shard(file: Path) -> Any:
    from tensorflow.python.lib.io.tf_record import tf_record_random_reader  # the public readers cannot seek

    return tf_record_random_reader(str(file))


def _decode(content: bytes, where: str) -> np.ndarray:
    """By TensorFlow, whose JPEG decoder rounds differently from Pillow's."""
    open_image(content, where)  # checks its size first
    return _tensorflow().io.decode_image(content, channels=3, expand_animations=False).numpy()


def _shards(folder: Path, name: str) -> tuple[list[Path], list[int]]:
    info = read_json(folder / "dataset_info.json")
    if not isinstance(info.get("splits"), list):
        maker = "was saved by Hugging Face's datasets, and " if "features" in info else ""
        raise InputError(f"{folder} {maker}is not RLDS: its dataset_info.json lists no splits. Convert it to LeRobot.")
    if info.get("fileFormat", "tfrecord") != "tfrecord":
        raise InputError(f"{folder} is stored as {info['fileFormat']}. Write it with file_format='tfrecord'.")
    splits = {split["name"]: split for split in info["splits"]}
    if name not in splits:
        raise unknown("demos.split", name, splits)
    lengths = [int(length) for length in splits[name]["shardLengths"]]
    template = splits[name].get("filepathTemplate", _TEMPLATE)
    fields = {"DATASET": info["name"], "SPLIT": name, "FILEFORMAT": "tfrecord", "NUM_SHARDS": f"{len(lengths):05d}"}
    template = template.replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
    return [fill_path(folder, template, SHARD_INDEX=f"{shard:05d}", **fields) for shard in range(len(lengths))], lengths


def _offsets(file: Path, records: int) -> list[int]:
    """Where each record starts, found by stepping from one length to the next."""
    offsets: list[int] = []
    offset, size = 0, file.stat().st_size
    with file.open("rb", buffering=0) as stream:
        while offset + _FRAMING <= size and len(offsets) < records:
            (length,) = struct.unpack("<Q", os.pread(stream.fileno(), 8, offset))
            if offset + _FRAMING + length > size:
                break
            check_bytes(f"A record of {file}", length)
            offsets.append(offset)
            offset += _FRAMING + length
    if len(offsets) != records or offset != size:
        raise ValueError(f"it does not hold the {records} whole records that dataset_info.json lists")
    return offsets


def _leaves(feature: dict[str, Any], key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    if "featuresDict" in feature:
        for name, inner in feature["featuresDict"]["features"].items():
            yield from _leaves(inner, f"{key}/{name}" if key else name)
    elif "sequence" in feature and key == "steps":
        yield from _leaves(feature["sequence"]["feature"], key)
    else:
        yield key, feature


def _shape(feature: dict[str, Any]) -> list[int]:
    return [int(size) for size in feature.get("shape", {}).get("dimensions", [])]
