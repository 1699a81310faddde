"""Intact files in the layouts of related tools are read, or are named for what they are."""

import json
import re

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from data import layouts
from data.layouts import LOSSY, assert_same, edit_json, episodes, read

from vla_rl.errors import InputError
from vla_rl.platforms import ALOHA

TWO_ARMS = episodes(ALOHA, (48, 64))
NUMBERS, PIXELS = np.zeros((9, 7)), np.zeros((9, 8, 8, 3), np.uint8)


def refused_as_intact(path, message, platform=None):
    with pytest.raises(InputError, match=message) as caught:
        data = read(path, platform)
        data[0].frames(data.cameras[0], [0])
    assert not re.search("damaged|copy it again", str(caught.value))


def test_robotwins_current_files_have_true_colours_whether_marked_or_not(tmp_path):
    layouts.write_robotwin_pairs(tmp_path / "checkout/data", TWO_ARMS, marked=lambda number: number % 2)
    data = read(tmp_path / "checkout", None)
    assert_same(data, TWO_ARMS, LOSSY)
    assert data.was_jpeg and data[3].instructions == ["lift the pot", "please lift the pot"]
    as_stored = read(tmp_path / "checkout", None, swap_colors=False)
    for number, order in ((0, -1), (1, 1)):
        [frame] = as_stored[number].frames("head_camera", [0])
        assert np.abs(frame[..., ::order].astype(int) - TWO_ARMS[number].frames["head_camera"][0]).mean() < LOSSY

    (listings := tmp_path / "checkout/data/demo_clean/lift_pot/aloha_agilex/instruction").mkdir()
    (listings / "episode_0000003.json").write_text(json.dumps({"seen": ["raise it"], "unseen": ["hoist it"]}))
    assert read(tmp_path / "checkout", None)[3].instructions == ["raise it"]


def test_marked_frames_in_robotwins_first_layout_keep_their_colours(tmp_path):
    layouts.write_robotwin(tmp_path, TWO_ARMS[:1])
    with h5py.File(next(tmp_path.rglob("*.hdf5")), "a") as file:
        frames = TWO_ARMS[0].frames["head_camera"]
        del file["observation/head_camera/rgb"]
        files = [layouts.jpeg(frame, comment=b"XPL-RGB1") for frame in [*frames, frames[0]]]
        file["observation/head_camera/rgb"] = np.array(files)
    assert_same(read(tmp_path, None), TWO_ARMS[:1], LOSSY)


def test_two_robots_or_two_layouts_are_not_mixed(tmp_path):
    for robot in ("aloha_agilex", "piper"):
        layouts.write_robotwin_pairs(tmp_path, TWO_ARMS[:1], robot=robot)
    refused_as_intact(tmp_path, "different robots")
    layouts.write_robotwin(tmp_path, TWO_ARMS[:1])
    refused_as_intact(tmp_path, "mixes layouts")


@pytest.mark.parametrize("compressed", [False, True])
def test_alohas_files_are_read_once_their_colours_are_settled(tmp_path, compressed):
    truths = TWO_ARMS[2:]
    folder = layouts.write_aloha(tmp_path / "pot", truths, compressed)
    with h5py.File(folder / "episode_0.hdf5", "a") as file:
        file.attrs["language_instruction"] = "lift the pot"
    refused_as_intact(folder, r"demos\.swap_colors")
    assert len(read(folder, ALOHA, swap_colors=False)[1].actions) == 0
    data = read(folder, ALOHA, swap_colors=False, instruction="lift the pot")
    assert_same(data, [truths[0]._replace(task="lift the pot"), truths[1]._replace(task="pot")], LOSSY * compressed)
    assert data.was_jpeg == compressed


@pytest.mark.parametrize(
    ("arrays", "from_libero", "message"),
    [
        ({"data/demo_1/states": NUMBERS}, True, "LIBERO's teleoperation.*create_dataset"),
        ({"data/demo_1/states": NUMBERS}, False, "robosuite or robomimic.*dataset_states_to_obs"),
        ({"data/demo_0/obs/agentview_image": PIXELS}, False, "robomimic's layout.*agentview_image.*LeRobot"),
        ({"data/demo_0/obs/ee_states": NUMBERS}, True, "without its camera agentview_rgb"),
        ({"data/demo_0/obs/agentview_rgb": PIXELS, "data/demo_0/actions": NUMBERS}, False, "no array .*ee_states"),
        ({"traj_0/actions": NUMBERS}, False, "ManiSkill's layout.*replay_trajectory"),
        ({"action": NUMBERS, "observations/qpos": NUMBERS}, False, "no frames"),
        ({"action/left_ee_poses": NUMBERS, "vision/cam_head/colors": PIXELS}, False, "no array .*joint_states"),
        ({"joint_action": NUMBERS}, False, "no array /joint_action"),
        ({"data": NUMBERS}, False, "none of the layouts.*'data'"),
        ({"data/episode_0/actions": NUMBERS}, False, "none of the layouts"),
    ],
)
def test_an_hdf5_file_that_is_not_read_is_named(tmp_path, arrays, from_libero, message):
    with h5py.File(tmp_path / "demo.hdf5", "w") as file:
        file.update(arrays)
        if from_libero:
            file["data"].attrs["problem_info"] = "{}"
    refused_as_intact(tmp_path, message)


def test_a_stray_file_among_good_ones_is_named(tmp_path):
    layouts.write_libero(tmp_path, episodes(), original=False)
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file["layer"] = NUMBERS
    refused_as_intact(tmp_path, r"weights\.h5 has none of the layouts")
    (tmp_path / "archive.h5").write_bytes(b"PK\x03\x04 a zip archive")
    refused_as_intact(tmp_path, r"archive\.h5 is not an HDF5 file")


def test_an_hdf5_compression_plugin_that_is_missing_is_named(tmp_path):
    folder = layouts.write_aloha(tmp_path / "pot", TWO_ARMS[:1], compressed=False)
    with h5py.File(folder / "episode_0.hdf5", "a") as file:
        del file["action"]
        file.create_dataset("action", (7, 14), "f4", compression=32001, allow_unknown_filter=True)
    refused_as_intact(folder, "HDF5 plugin 32001")


def test_intact_lerobot_and_rlds_folders_are_not_called_damaged(tmp_path):
    folder = layouts.write_lerobot_v2(tmp_path / "v2", episodes())
    file = folder / "data/chunk-000/episode_000000.parquet"
    table = pq.read_table(file)
    webp = [{"bytes": b"RIFF\0\0\0\0WEBPVP8 ", "path": None}] * len(table)
    pq.write_table(table.drop_columns("image").append_column("image", [webp]), file)
    refused_as_intact(folder, "neither PNG nor JPEG")
    pq.write_table(table.drop_columns("state"), file)
    refused_as_intact(folder, "no column state")
    edit_json(folder / "meta/info.json", features={"actions": {"shape": [7]}})
    refused_as_intact(folder, "it has no 'dtype'")

    (saved := tmp_path / "saved").mkdir()
    (saved / "dataset_info.json").write_text(json.dumps({"features": {}}))
    refused_as_intact(saved, "Hugging Face's datasets")
