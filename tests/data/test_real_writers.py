"""Against lerobot and tensorflow_datasets themselves, which tests/writers.sh installs."""

from pathlib import Path

import numpy as np
import pytest
from data import layouts
from data.layouts import LOSSY, assert_same, read

from helpers import ROOT, SHARED, need, python, run
from vla_rl.demonstrations.lerobot_writer import write_lerobot
from vla_rl.platforms import LIBERO

pytestmark = pytest.mark.long
TRUTH = layouts.episodes()
WRITERS = ROOT / ".venv/writers"


@pytest.fixture
def real(tmp_path):
    arrays = {"instructions": [truth.instruction for truth in TRUTH]}
    for number, truth in enumerate(TRUTH):
        values = (*truth.frames.values(), layouts.simulator_actions(truth).astype(np.float32), truth.proprio)
        keys = (f"{number}/{key}" for key in ("image", "wrist_image", "action", "state"))
        arrays |= dict(zip(keys, values, strict=True))
    np.savez(tmp_path / "episodes.npz", **arrays)

    def call(name, *words):
        need((WRITERS / name / "installed").exists(), "tests/writers.sh has not been run")
        env = {"HF_HOME": tmp_path / "hub", "HF_HUB_OFFLINE": 1, "LD_LIBRARY_PATH": WRITERS / "ffmpeg"}
        script = Path(__file__).with_name("real_writers.py")
        run(
            WRITERS / name / "bin/python", script, tmp_path / "episodes.npz", *words, env=env | {"NO_GCE_CHECK": "true"}
        )

    return call


@pytest.mark.parametrize(("name", "version"), [("lerobot-v2", "v2.1"), ("lerobot-v3", "v3.0")])
def test_what_lerobot_writes_gives_the_same_samples_as_the_other_formats(tmp_path, real, name, version):
    real(name, "png", tmp_path / "png", "video", tmp_path / "video")
    for kind, loss in (("png", 0), ("video", LOSSY)):
        data = read(tmp_path / kind, turn_images=False, keep_failed=True)
        assert data.source.format == f"LeRobot {version}"
        assert_same(data, TRUTH, loss, named_tasks=False)
        assert_same(read(tmp_path / kind, turn_images=False), TRUTH[:2] + TRUTH[3:], loss, named_tasks=False)


def test_lerobot_opens_what_we_write(tmp_path, real):
    for kind in ("png", "video"):
        (tmp_path / kind).mkdir()
        write_lerobot(tmp_path / kind, layouts.recordings(TRUTH, failed=[1]), LIBERO, 20, video=kind == "video")
    real("lerobot-v3", "read-lerobot", tmp_path / "png", "read-lerobot", tmp_path / "video")
    for kind, loss in (("png", 0), ("video", LOSSY)):
        found, actions = np.load(tmp_path / f"{kind}.npz"), np.vstack([truth.actions for truth in TRUTH])
        np.testing.assert_array_equal(found["action"], actions)
        np.testing.assert_array_equal(found["observation.state"], np.vstack([truth.proprio for truth in TRUTH]))
        np.testing.assert_allclose(found["mean"], actions.mean(axis=0), atol=1e-6)
        assert found["task"].tolist() == [truth.instruction for truth in TRUTH for _ in truth.actions]
        assert found["episode_index"][found["next.success"]].tolist() == [0, 2, 3] and found["episodes"] == 4
        for camera in LIBERO.cameras:
            frames = np.rint(found[f"observation.images.{camera}"] * 255).transpose(0, 2, 3, 1)
            errors = np.abs(frames - np.vstack([truth.frames[camera] for truth in TRUTH]))
            assert errors.mean(axis=(1, 2, 3)).max() <= loss


def test_rlds_is_read_as_tensorflow_datasets_writes_and_reads_it(tmp_path, real):
    need((SHARED / "data").is_dir(), "the reference data in ../shared is absent")
    (tmp_path / "bridge").symlink_to(SHARED / "data/rlds/bridge_dataset/1.0.0")
    folders = {"rlds": "libero_goal_no_noops", "rlds-wordings": "wordings", "read-rlds": "bridge"}
    real("tfds", *(word for verb, name in folders.items() for word in (verb, tmp_path / name)))
    script = """
import numpy as np
from data.layouts import LOSSY, assert_same, episodes, read

assert_same(read("libero_goal_no_noops"), episodes(), LOSSY, named_tasks=False)
assert read("wordings", None)[3].instructions == ["open the drawer", "please open the drawer"]
expected, compared = dict(np.load("bridge.npz")), 0
for split in ("train", "val"):
    data = read("bridge", None, split=split, keep_unlabelled=True)
    for number, episode in enumerate(data):
        found = {camera: episode.frames(camera, range(len(episode.actions))) for camera in data.cameras}
        found |= {"action": episode.actions, "state": episode.proprio, "instruction": episode.instructions[0]}
        for key, array in found.items():
            np.testing.assert_array_equal(np.asarray(array), expected.pop(f"{split}/{number}/{key}"), strict=True)
        compared += 1
assert compared == 50 and not expected
"""
    python(script, cwd=tmp_path, env={"PYTHONPATH": ROOT / "tests"})
