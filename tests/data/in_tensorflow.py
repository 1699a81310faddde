"""The tests that need TensorFlow in their process. test_tensorflow.py runs them."""

import json
import sys

import numpy as np
import pytest
from data import layouts
from data.layouts import read

from helpers import SHARED
from vla_rl.errors import InputError
from vla_rl.platforms import BRIDGE, LIBERO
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
