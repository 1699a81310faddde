"""The tests that need TensorFlow in their process. test_tensorflow.py runs them."""

import json
import sys

import numpy as np
import pytest
from data import layouts
from data.layouts import read

from helpers import SHARED
from vla_rl.config.schema import SftSettings
from vla_rl.demonstrations.statistics import compute_statistics
from vla_rl.errors import InputError
from vla_rl.platforms import BRIDGE, LIBERO, RobotPlatform
from vla_rl.preprocessing import Preprocessor
from vla_rl.utils import images

sys.modules["keras"] = None  # it is not needed, and takes a third of the time of the import
import tensorflow as tf  # noqa: E402

SAMPLE = SHARED / "data/rlds/bridge_dataset"
TRUTH = layouts.episodes()


def lanczos(image, size):
    resized = tf.image.resize(image, (size, size), method="lanczos3", antialias=True)
    return tf.cast(tf.clip_by_value(tf.round(resized), 0, 255), tf.uint8)


def center_crop(image, size):
    side = tf.sqrt(0.9)
    start = (1 - side) / 2
    box = [[start, start, start + side, start + side]]
    cropped = tf.image.crop_and_resize(tf.image.convert_image_dtype(image, tf.float32)[None], box, [0], (size, size))
    return tf.image.convert_image_dtype(tf.clip_by_value(cropped[0], 0, 1), tf.uint8, saturate=True)


STEPS = {
    "jpeg": lambda image, _: tf.io.decode_image(tf.image.encode_jpeg(image), expand_animations=False),
    "lanczos": lanczos,
    "center_crop": center_crop,
}


@pytest.mark.parametrize("size", [224, 96])
@pytest.mark.parametrize("shape", [(256, 256), (224, 224), (128, 128), (240, 320), (480, 640), (37, 53), (301, 97)])
def test_preprocessing_equals_tensorflows(shape, size):
    image = np.random.default_rng([*shape, size]).integers(0, 256, (*shape, 3), np.uint8)
    chained = image
    for name, step in STEPS.items():
        assert_equal(images.STEPS[name](image, size), step(image, size), but_for_ties=name == "lanczos")
        chained = step(chained, size)
    assert_equal(Preprocessor(size, tuple(LIBERO.image_steps))(image), chained, but_for_ties=True)


def assert_equal(ours, theirs, but_for_ties):
    """A resized value that is half-way between two levels, to float32's precision, may round to either."""
    apart = np.abs(ours.astype(int) - theirs.numpy())
    assert apart.max() <= but_for_ties and apart.mean() < 1e-4


def test_the_real_sample_is_read_whole():
    """test_real_writers.py compares it with tensorflow_datasets itself."""
    data, lists = read(SAMPLE, None), {"action": tf.float32, "observation/state": tf.float32}
    lists |= {f"observation/{camera}": tf.string for camera in data.cameras}
    features = {f"steps/{key}": tf.io.VarLenFeature(kind) for key, kind in lists.items()}
    records = list(tf.data.TFRecordDataset(str(next(SAMPLE.glob("*/*train.tfrecord*")))))
    assert (len(data), len(records), len(data.cameras), data.name, data.was_jpeg) == (25, 25, 4, "bridge_dataset", True)
    for episode, record in zip(data, records, strict=True):
        actions, state, *cameras = (tf.io.parse_single_example(record, features)[key].values for key in features)
        np.testing.assert_array_equal(episode.actions.ravel(), actions)
        np.testing.assert_array_equal(episode.proprio.ravel(), state)
        for camera, files in zip(data.cameras, cameras, strict=True):
            expected = [tf.io.decode_jpeg(file) for file in files.numpy()[::5]]
            np.testing.assert_array_equal(episode.frames(camera, range(0, len(files), 5)), expected)
    assert read(SAMPLE, BRIDGE, split="val").cameras == ["image_0"]


@pytest.fixture
def rlds(tmp_path):
    """As OpenVLA's Long suite, whose shards are not named after its folder."""
    folder = tmp_path / "libero_10_no_noops/1.0.0"
    folder.mkdir(parents=True)
    for shard, truths in enumerate([TRUTH[:1], TRUTH[1:]]):
        with tf.io.TFRecordWriter(str(folder / f"liber_o10-train.tfrecord-{shard:05d}-of-00002")) as file:
            for truth in truths:
                example = tf.train.Example()
                values = example.features.feature
                values["steps/action"].float_list.value.extend(layouts.simulator_actions(truth).ravel())
                values["steps/observation/state"].float_list.value.extend(truth.proprio.ravel())
                values["steps/language_instruction"].bytes_list.value.extend([truth.instruction.encode()] * 7)
                values["episode_metadata/success"].int64_list.value.append(int(truth is not TRUTH[2]))
                for key, frames in zip(("image", "wrist_image"), truth.frames.values(), strict=True):
                    files = [tf.io.encode_jpeg(frame).numpy() for frame in frames]
                    values[f"steps/observation/{key}"].bytes_list.value.extend(files)
                file.write(example.SerializeToString())

    def group(**features):
        return {"featuresDict": {"features": features}}

    image = {"image": {"shape": {"dimensions": ["64", "64", "3"]}, "encodingFormat": "jpeg"}}
    action, state = ({"tensor": {"shape": {"dimensions": [size]}}} for size in "78")
    step = group(action=action, observation=group(wrist_image=image, image=image, state=state))
    (folder / "features.json").write_text(json.dumps(group(steps={"sequence": {"feature": step}})))
    info = {"name": "liber_o10", "splits": [{"name": "train", "shardLengths": ["1", "3"]}]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


def test_openvlas_sets_need_no_setting_and_others_are_asked_about(rlds):
    layouts.assert_same(read(rlds.parent, None, keep_failed=True), TRUTH, layouts.LOSSY, named_tasks=False)
    assert [len(episode.actions) for episode in read(rlds)] == [7, 12, 0, 9]
    assert read(rlds).name == "libero_10_no_noops"
    with pytest.raises(InputError, match=r"Unknown demos\.split 'val'"):
        read(rlds, split="val")
    with pytest.raises(InputError, match=r"demos\.turn_images"):
        read(rlds.parent.rename(rlds.parent.with_name("mine")))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9], "does not hold the 3 whole records"),
        (lambda content: b"\xff" * 8 + content[8:], "does not hold the 3 whole records"),
        (lambda content: content[:500] + b"changed" + content[507:], "record 0 of .*corrupted"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_damaged_shard_is_named(rlds, damage, message):
    shard = next(rlds.glob("*-00001-of-*"))
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(InputError, match=message) as caught:
        list(read(rlds))
    assert shard.name in str(caught.value)


def test_a_shards_template_stays_in_its_folder(rlds):
    layouts.edit_json(rlds / "dataset_info.json", name="../liber_o10")
    with pytest.raises(InputError, match="outside it"):
        read(rlds)


ARM, LENGTH = RobotPlatform(name="arm", action_size=2, chunk_length=1, cameras=["image"]), 3
BLACK = layouts.png(np.zeros((4, 4, 3), np.uint8))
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


def write_instructions(folder, key, texts, kind=TEXT):
    folder.mkdir()
    with tf.io.TFRecordWriter(f"{folder}/set-train.tfrecord-00000-of-00001") as shard:
        for text in texts:
            example, repeats = tf.train.Example(), LENGTH if key.startswith("steps") else 1
            values = example.features.feature
            values["steps/action"].float_list.value.extend(range(2 * LENGTH))
            values["steps/observation/image"].bytes_list.value.extend([BLACK] * LENGTH)
            values["steps/language_instruction"].bytes_list.value.extend([b""] * LENGTH)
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


@pytest.mark.parametrize(("key", "kind"), KEYS.items())
def test_instructions_are_found_under_the_usual_keys(tmp_path, key, kind):
    data = read(write_instructions(tmp_path / "set", key, ["", "push the cup", " "], kind), ARM)
    found = compute_statistics(data, SftSettings(held_out=0), ARM)
    assert data[1].instructions == ["push the cup"] and found.training == [(1, LENGTH)]
    assert "2 of 3 episodes, which have no instruction" in found.warnings[0]


def test_a_set_without_instructions_needs_one_given(tmp_path):
    unlabelled = write_instructions(tmp_path / "set", "episode_metadata/file_path", ["a.npy"])
    with pytest.raises(InputError, match=r"demos\.instruction=.*steps/language_instruction"):
        compute_statistics(read(unlabelled, ARM), SftSettings(), ARM)
    assert read(unlabelled, ARM, instruction="push it")[0].instructions == ["push it"]
