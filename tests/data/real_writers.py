"""Writes and reads data sets with lerobot and tensorflow_datasets, in the environments of tests/writers.sh.

Arguments: a file of episodes to write, then VERB FOLDER pairs. What is read goes to FOLDER.npz.
"""

import sys
from pathlib import Path

import numpy as np

CAMERAS = ("image", "wrist_image")


def episodes():
    stored = np.load(sys.argv[1])
    for number in range(len(stored["instructions"])):
        yield (
            str(stored["instructions"][number]),
            {key: stored[f"{number}/{key}"] for key in (*CAMERAS, "action", "state")},
        )


def write_lerobot(folder, kind):
    import lerobot
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    names = {camera: f"observation.images.{camera}" for camera in CAMERAS}
    image = {"dtype": kind, "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
    features = {name: dict(image) for name in names.values()}
    names |= {"action": "action", "state": "observation.state"}
    for key, kind_of_number, size in (
        ("action", "float32", 7),
        ("observation.state", "float32", 8),
        ("next.success", "bool", 1),
    ):
        features[key] = {"dtype": kind_of_number, "shape": (size,), "names": None}
    data = LeRobotDataset.create("local/test", 20, root=folder, features=features, use_videos=kind == "video")
    for number, (task, arrays) in enumerate(episodes()):
        for step in range(len(arrays["action"])):
            frame = {name: arrays[key][step] for key, name in names.items()}
            frame["next.success"] = np.array([number != 2 and step == len(arrays["action"]) - 1])
            if lerobot.__version__ < "0.4":
                data.add_frame(frame, task)
            else:
                data.add_frame(frame | {"task": task})
        data.save_episode()
    if hasattr(data, "finalize"):
        data.finalize()


def read_lerobot(folder):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    data = LeRobotDataset("local/test", root=folder)
    rows = [data[index] for index in range(len(data))]
    found = {key: np.stack([np.asarray(row[key]) for row in rows]) for key in rows[0]}
    np.savez(f"{folder}.npz", **found, mean=data.meta.stats["action"]["mean"], episodes=data.num_episodes)


def write_rlds(folder, wordings):
    import tensorflow_datasets as tfds

    kinds = tfds.features
    seen = {camera: kinds.Image(shape=(64, 64, 3), encoding_format="jpeg") for camera in CAMERAS}
    seen["state"] = kinds.Tensor(shape=(8,), dtype=np.float32)
    text = kinds.Sequence(kinds.Text()) if wordings else kinds.Text()
    step = {"observation": seen, "action": kinds.Tensor(shape=(7,), dtype=np.float32), "language_instruction": text}

    class Demos(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        name = "wordings_set" if wordings else "one_wording_set"
        pkg_dir_path = folder.parent  # where it looks for a description

        def _info(self):
            features = kinds.FeaturesDict({"steps": kinds.Dataset(step)})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for number, (task, arrays) in enumerate(episodes()):
                said = [task, f"please {task}"] if wordings else task
                steps = [
                    {
                        "observation": {key: arrays[key][at] for key in seen},
                        "action": action,
                        "language_instruction": said,
                    }
                    for at, action in enumerate(arrays["action"])
                ]
                yield number, {"steps": steps}

    Demos(data_dir=folder.parent).download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    )
    (folder.parent / Demos.name).rename(folder)


def read_rlds(folder):
    import tensorflow_datasets as tfds

    found = {}
    for split, data in tfds.builder_from_directory(str(folder)).as_dataset().items():
        for number, episode in enumerate(data):
            steps = next(iter(tfds.as_numpy(episode["steps"].batch(10**4))))
            arrays = steps["observation"] | {"action": steps["action"]}
            arrays["instruction"] = steps["language_instruction"][0].decode()
            found |= {f"{split}/{number}/{key}": array for key, array in arrays.items()}
    np.savez(f"{folder}.npz", **found)


def without_tfds_bucket():
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # or a builder asks Google's bucket for metadata


VERBS = {
    "png": lambda folder: write_lerobot(folder, "image"),
    "video": lambda folder: write_lerobot(folder, "video"),
    "read-lerobot": read_lerobot,
    "rlds": lambda folder: write_rlds(folder, wordings=False),
    "rlds-wordings": lambda folder: write_rlds(folder, wordings=True),
    "read-rlds": read_rlds,
}

if __name__ == "__main__":
    if "rlds" in sys.argv[2]:
        without_tfds_bucket()
    for verb, folder in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        VERBS[verb](Path(folder))
