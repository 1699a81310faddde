"""Writes small RLDS data sets into the working folder, and checks which instructions are read from them."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from data.layouts import png, read

from vla_rl.config.schema import SftSettings
from vla_rl.demonstrations.statistics import compute_statistics
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform

ARM, STEPS = RobotPlatform(name="arm", action_size=2, chunk_length=1, cameras=["image"]), 3
TEXT = {"text": {}}
CODES = {"tensor": {"shape": {"dimensions": ["512"]}, "dtype": "int32", "encoding": "none"}}


def described(features):
    """TFDS's nested form of features that are given by their paths."""
    inner = {}
    for path, feature in features.items():
        name, _, rest = path.partition("/")
        if rest:
            inner.setdefault(name, {})[rest] = feature
    nested = {name: described(part) for name, part in inner.items()}
    if "steps" in nested:
        nested["steps"] = {"sequence": {"feature": nested["steps"]}}
    return {"featuresDict": {"features": {path: it for path, it in features.items() if "/" not in path} | nested}}


def write(name, key, texts, kind=TEXT):
    (folder := Path(name)).mkdir()
    with tf.io.TFRecordWriter(f"{name}/set-train.tfrecord-00000-of-00001") as shard:
        for text in texts:
            example, repeats = tf.train.Example(), STEPS if key.startswith("steps") else 1
            values = example.features.feature
            values["steps/action"].float_list.value.extend(range(2 * STEPS))
            values["steps/observation/image"].bytes_list.value.extend([png(np.zeros((4, 4, 3), np.uint8))] * STEPS)
            values["steps/language_instruction"].bytes_list.value.extend([b""] * STEPS)
            if kind is CODES:
                values[key].int64_list.value.extend(text.encode().ljust(512, b"\0") * repeats)
            else:
                values[key].bytes_list.value[:] = [text.encode()] * repeats
            shard.write(example.SerializeToString())
    features = {"steps/action": {"tensor": {"shape": {"dimensions": ["2"]}}}, "steps/language_instruction": TEXT}
    features |= {"steps/observation/image": {"image": {"shape": {"dimensions": ["4", "4", "3"]}}}, key: kind}
    (folder / "features.json").write_text(json.dumps(described(features)))
    splits = [{"name": "train", "shardLengths": [len(texts)]}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "set", "splits": splits}))
    return folder


KEYS = {
    "steps/language_instruction": TEXT,
    "steps/language_instruction_2": TEXT,
    "steps/natural_language_instruction": TEXT,
    "steps/observation/natural_language_instruction": TEXT,
    "steps/observation/instruction": CODES,
    "episode_metadata/language_instruction": TEXT,
    "episode_metadata/task_description": TEXT,
}
for number, (key, kind) in enumerate(KEYS.items()):
    data = read(write(f"set{number}", key, ["", "push the cup", " "], kind), ARM)
    found = compute_statistics(data, SftSettings(held_out=0), ARM)
    assert data[1].instructions == ["push the cup"] and found.training == [(1, STEPS)], key
    assert "2 of 3 episodes, which have no instruction" in found.warnings[0]

unlabelled = write("unlabelled", "episode_metadata/file_path", ["a.npy"])
with pytest.raises(InputError, match=r"demos\.instruction=.*steps/language_instruction"):
    compute_statistics(read(unlabelled, ARM), SftSettings(), ARM)
assert read(unlabelled, ARM, instruction="push it")[0].instructions == ["push it"]
