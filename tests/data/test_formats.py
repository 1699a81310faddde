import io
import json
import shutil

import h5py
import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
from data import layouts
from data.layouts import LOSSY, assert_same, edit_json, episodes, read, recordings
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from helpers import fingerprint, python
from vla_rl.config.demos import DemoSettings
from vla_rl.config.schema import SftSettings
from vla_rl.demonstrations import conventions, formats, lerobot_writer, parquet, source
from vla_rl.demonstrations.cameras import match_cameras
from vla_rl.demonstrations.lerobot_writer import write_lerobot
from vla_rl.demonstrations.statistics import compute_statistics
from vla_rl.errors import InputError
from vla_rl.platforms import ALOHA, BRIDGE, LIBERO

TRUTH = episodes()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def libero_files(tmp_path):
    return layouts.write_libero(tmp_path / "libero_goal", TRUTH, original=False)


@pytest.fixture
def v2(tmp_path):
    return layouts.write_lerobot_v2(tmp_path / "v2", TRUTH)


def written(folder, truths=TRUTH, failed=(), platform=LIBERO, **options):
    folder.mkdir(exist_ok=True)
    write_lerobot(folder, recordings(truths, failed), platform, 20, **options)
    return folder


def read_all(path, platform=LIBERO, **keys):
    data = read(path, platform, **keys)
    return [data[index].frames(camera, [0, 4]) for index in range(len(data)) for camera in data.cameras]


@pytest.mark.parametrize("original", [True, False])
def test_libero_files_give_the_episodes_that_were_recorded(tmp_path, original):
    truths = episodes(size=(128, 128))
    folder = layouts.write_libero(tmp_path / "libero_goal", truths, original)
    data = read(folder)
    assert_same(data, truths)
    assert (data.name, data.was_jpeg) == ("libero_goal", False)
    assert_same(read(folder / "open_the_drawer_demo.hdf5", None), truths[2:])
    assert len(read(folder, drop_noops=False)[0].actions) == len(truths[0].actions) + original


def test_libero_files_of_unknown_origin_are_asked_about(tmp_path, libero_files):
    folder = layouts.write_libero(tmp_path / "rewritten", TRUTH, original=True)
    with pytest.raises(InputError, match=r"demos\.action_offset=1"):
        read(folder)
    assert_same(read(folder, action_offset=1), TRUTH)
    with pytest.raises(InputError, match="mixes files whose conventions differ"):
        read(tmp_path)


def test_robotwin_files_give_the_episodes_that_were_recorded(tmp_path):
    truths = episodes(ALOHA, (48, 64))
    tree = layouts.write_robotwin(tmp_path / "data", truths)
    assert_same(read(tree, ALOHA), truths, LOSSY)
    data = read(tree / "lift_pot" / "demo_clean", None)
    assert_same(data, truths[2:], LOSSY)
    assert (data.name, data.was_jpeg) == ("lift_pot", True)
    assert data[0].instructions == ["lift the pot", "please lift the pot"]
    shutil.rmtree(tree / "lift_pot/demo_clean/instructions")
    with pytest.raises(InputError, match="instructions/ folder"):
        compute_statistics(read(tree / "lift_pot", ALOHA), SftSettings(), ALOHA)


def test_what_a_conversion_leaves_open_is_asked_all_at_once(tmp_path, v2):
    assert_same(read(v2, turn_images=False), TRUTH, named_tasks=False)
    other = layouts.write_lerobot_v2(tmp_path / "other", TRUTH, gripper=(1, 0))
    with pytest.raises(
        InputError, match=r"(?s)demos\.turn_images.*from 0 to 1 and its episodes start at 1.*gripper_open"
    ):
        read(other)
    assert_same(read(other, turn_images=False, gripper_open=1, gripper_closed=0), TRUTH, named_tasks=False)
    changed = read(v2, turn_images=True, swap_colors=True)[1].frames("agentview", [3])[0]
    np.testing.assert_array_equal(changed, TRUTH[1].frames["agentview"][3, ::-1, ::-1, ::-1])
    mirrored = read(v2, turn_images=False, mirror_images=True)[1].frames("agentview", [3])[0]
    np.testing.assert_array_equal(mirrored, TRUTH[1].frames["agentview"][3, :, ::-1])


def test_every_convention_is_shown_even_where_the_data_is_taken_as_stored(v2):
    notes = " ".join(read(v2, None).notes)
    assert all(key in notes for key in ("turn_images", "swap_colors", "action_offset", "The state is state"))


def test_a_gripper_is_never_read_the_wrong_way_round(tmp_path, v2):
    with pytest.raises(InputError, match="Which action opens the gripper"):
        read(layouts.write_lerobot_v2(tmp_path / "reversed", TRUTH, gripper=(1, -1)), turn_images=False)
    with pytest.raises(InputError, match=r"action is -1 in episode 0 .* outside 1 \(open\) to 0"):
        read(v2, turn_images=False, gripper_open=1, gripper_closed=0)[0]
    raw = LIBERO.model_copy(update={"gripper_dims": []})
    assert read(v2, raw, turn_images=False)[0].actions[0, 6] == -1
    with pytest.raises(InputError, match=r"recorded with gripper_dims=\[6\]"):
        read(written(tmp_path / "own"), raw)


@given(st.lists(st.tuples(st.sampled_from([0, 1e-5, 0.5]), st.sampled_from([-1, 1])), max_size=12))
def test_noops_are_those_of_openvlas_loop(steps):
    kept = []
    for step, (movement, gripper) in enumerate(steps):
        if movement >= 1e-4 or (kept and gripper != steps[kept[-1]][1]):
            kept.append(step)
    assert np.flatnonzero(~conventions._noops(np.reshape(steps, (-1, 2)), [1])).tolist() == kept


@pytest.mark.parametrize(
    ("platform", "stored", "places"),
    [
        (LIBERO, ["observation.images.image2", "observation.images.image"], [1, 0]),
        (LIBERO, ["observation.images.laptop"], [0]),
        (LIBERO, ["wrist_image"], []),
        (LIBERO, ["laptop", "phone"], []),
        (LIBERO.model_copy(update={"cameras": ["front"]}), ["observation.images.wrist_left"], []),
        (LIBERO.model_copy(update={"cameras": ["wrist"]}), ["laptop"], []),
        (LIBERO.model_copy(update={"cameras": ["image", "wrist"]}), ["image", "image2"], [0]),
        (ALOHA, ["image", "left_wrist_image", "low_cam_image", "right_wrist_image"], [0, 1, 3]),
        (ALOHA, ["observation.images.cam_right_wrist", "observation.images.cam_high"], [1]),
        (BRIDGE, ["image_1", "image_0"], [1]),
    ],
)
def test_cameras_are_matched_by_name(platform, stored, places):
    assert match_cameras(platform.cameras, stored) == [stored[place] for place in places]


def test_cameras_and_state_can_be_chosen(v2):
    data = read(v2, turn_images=False, cameras="wrist_image", state="[]")
    assert data.cameras == ["agentview"] and data[0].proprio is None
    np.testing.assert_array_equal(data[0].frames("agentview", [2])[0], TRUTH[0].frames["robot0_eye_in_hand"][2])
    assert read(v2, None, state="state,actions")[0].proprio.shape == (7, 15)
    assert read(v2, None).cameras == ["image", "wrist_image"]


@pytest.mark.parametrize(
    ("platform", "keys", "message"),
    [
        (ALOHA, {}, "actions have 7 numbers, not 14"),
        (BRIDGE, {}, "state has 8 numbers, not 7"),
        (LIBERO, {"cameras": "imag"}, "Did you mean 'image'"),
        (LIBERO, {"state": "stat"}, "Did you mean 'state'"),
        (LIBERO, {"split": "val"}, "is for RLDS"),
        (LIBERO.model_copy(update={"cameras": ["overhead"]}), {}, "Which camera is the platform's overhead"),
        (None, {"gripper_open": 1, "gripper_closed": 0}, "needs a platform with gripper_dims"),
    ],
)
def test_what_does_not_fit_is_refused(v2, platform, keys, message):
    with pytest.raises(InputError, match=message):
        read(v2, platform, **keys)


@pytest.mark.parametrize(("video", "size"), [(False, (64, 64)), (True, (64, 64)), (True, (45, 63))])
def test_recordings_are_read_back_with_no_setting(tmp_path, monkeypatch, video, size):
    small = {"_FILE_BYTES": 6000, "_GROUP_BYTES": 500, "_EPISODES_PER_FILE": 2, "_CHUNK_FILES": 2}
    for name, value in small.items():
        monkeypatch.setattr(lerobot_writer, name, value)
    monkeypatch.setattr(parquet, "_KEPT_BYTES", 0)
    truths = episodes(size=size, lengths=(7, 25, 1, 9, 6))
    folder = written(tmp_path, truths, failed=[3], video=video)
    assert len(list(folder.glob("videos/*agentview/*/*" if video else "data/*/*"))) > 1
    assert_same(read(folder), truths[:3] + truths[4:], LOSSY * video)
    assert_same(read(folder, keep_failed=True), truths, LOSSY * video)
    statistics = json.loads((folder / "meta/stats.json").read_text())["action"]
    actions = np.vstack([truth.actions for truth in truths])
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(statistics[name], getattr(actions, name)(axis=0), atol=1e-6)


def test_an_interrupted_write_is_no_data_set_and_is_replaced(tmp_path, v2):
    def interrupted():
        yield from recordings(TRUTH)
        raise KeyboardInterrupt

    folder = written(tmp_path / "own")
    (folder / "config.yaml").write_text("kept")
    with pytest.raises(KeyboardInterrupt):
        write_lerobot(folder, interrupted(), LIBERO, 20, video=True)
    with pytest.raises(InputError, match="still being written"):
        read(folder)
    assert_same(read(written(folder, TRUTH[:1])), TRUTH[:1])
    assert (folder / "config.yaml").read_text() == "kept" and not list(folder.rglob("*.mp4"))
    before = fingerprint(v2)
    with pytest.raises(InputError, match="did not write"):
        written(v2)
    assert fingerprint(v2) == before
    with pytest.raises(InputError, match=r"demos\.keep_failed=true"):
        read(written(folder, failed=range(4)))
    edit_json(folder / "meta/vla_rl.json", format_version=2)
    with pytest.raises(InputError, match="Upgrade vla-rl"):
        read(folder)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_a_png_file_of_any_mode_decodes_to_rgb(mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)).convert(mode)
    image.save(file := io.BytesIO(), "PNG")
    np.testing.assert_array_equal(source.decode_image(file.getvalue(), ""), image.convert("RGB"))


@pytest.mark.parametrize("damage", ["cut", "pointer", "missing"])
def test_each_damaged_file_is_named(tmp_path, v2, libero_files, damage):
    own = written(tmp_path / "own", video=True)
    needed = [file for folder in (v2, own, libero_files) for file in folder.rglob("*.*") if file.is_file()]
    for file in needed:
        optional = file.suffix == ".hdf5" or file.name == "vla_rl.json"
        if file.name == "stats.json" or (damage == "missing" and optional):
            continue
        content, folder = file.read_bytes(), tmp_path / file.relative_to(tmp_path).parts[0]
        file.unlink()
        if damage != "missing":
            file.write_bytes(POINTER if damage == "pointer" else content[: len(content) // 2 - 3])
        with pytest.raises(InputError, match="Git LFS" if damage == "pointer" else None) as caught:
            read_all(folder, turn_images=False)
        assert str(folder if damage == "missing" else file) in str(caught.value)
        file.write_bytes(content)


def test_changed_bytes_and_misplaced_rows_are_found(tmp_path, v2):
    file = written(tmp_path / "own") / "data/chunk-000/file-000.parquet"
    file.write_bytes(file.read_bytes().replace(TRUTH[0].actions[0].tobytes(), bytes(28)))
    with pytest.raises(InputError, match="checksum"):
        read(tmp_path / "own")
    shutil.copyfile(v2 / "data/chunk-000/episode_000001.parquet", v2 / "data/chunk-000/episode_000002.parquet")
    with pytest.raises(InputError, match="episode 2 is not where"):
        read_all(v2, turn_images=False)


def test_rows_are_found_in_one_large_row_group(tmp_path):
    file = written(tmp_path) / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(file), file, row_group_size=10**6, compression="snappy")
    data = read(tmp_path)
    data[1].actions[:] = data[1].proprio[:] = 0  # and what is kept of them cannot be changed from outside
    assert_same(data, TRUTH)


@pytest.mark.parametrize("template", ["../outside.parquet", "{outside}", "{episode_index.__class__}"])
def test_a_path_template_stays_in_its_folder(tmp_path, v2, template):
    outside = shutil.copyfile(v2 / "data/chunk-000/episode_000000.parquet", tmp_path / "outside.parquet")
    edit_json(v2 / "meta/info.json", data_path=template.replace("{outside}", str(outside)))
    with pytest.raises(InputError, match="outside it" if "outside" in template else r"__class__\} is missing"):
        read(v2, None)


@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual"])
def test_hdf5_arrays_in_other_files_are_not_read(tmp_path, libero_files, way):
    other = tmp_path / "other.h5"
    with h5py.File(other, "w") as file:
        file["actions"] = np.ones((7, 7))
    with h5py.File(next(libero_files.glob("KITCHEN*")), "a") as file:
        demo = file["data/demo_2"]
        del demo["actions"]
        file["way"] = link = h5py.ExternalLink(other, "actions")
        if way == "storage":
            demo.create_dataset("actions", (7, 7), "f8", external=[(other, 0, 392)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((7, 7), "f8")
            layout[:] = h5py.VirtualSource(str(other), "actions", (7, 7))
            demo.create_virtual_dataset("actions", layout)
        else:
            demo["actions"] = link if way == "link" else h5py.SoftLink("/way")
    with pytest.raises(InputError, match="are not followed"):
        read(libero_files)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("actions", {"data": np.where(np.arange(12)[:, None] == 3, np.nan, np.ones(7))}, "NaN or infinite at step 3"),
        ("actions", {"data": np.ones((11, 7))}, "11 actions and 12 states"),
        ("actions", {"data": np.ones((12, 6))}, "the first episode's have"),
        ("actions", {"shape": (10**9, 7), "dtype": "f8", "chunks": True}, "past the limit"),
        ("obs/agentview_rgb", {"shape": (12, 10**5, 10**5, 3), "dtype": "u1", "chunks": True}, "pixels per side"),
        ("obs/agentview_rgb", {"shape": (9, 8, 8, 3), "dtype": "u1"}, "9 frames for 12 steps"),
    ],
)
def test_a_bad_episode_is_named(libero_files, name, array, message):
    with h5py.File(next(libero_files.glob("KITCHEN*")), "a") as file:
        del file[f"data/demo_11/{name}"]
        file.create_dataset(f"data/demo_11/{name}", **array)
    with pytest.raises(InputError, match=message) as caught:
        read_all(libero_files)
    assert "turn_on_the_stove_demo.hdf5" in str(caught.value)


@pytest.mark.parametrize("suffix", [".parquet", ".mp4", ".hdf5"])
def test_few_files_stay_open(tmp_path, v2, monkeypatch, suffix):
    monkeypatch.setattr(source, "OPEN_FILES", 2)
    monkeypatch.setattr(lerobot_writer, "_FILE_BYTES", 1)
    if suffix == ".hdf5":
        data = read(layouts.write_robotwin_pairs(tmp_path / "own", episodes(ALOHA)), ALOHA)
    else:
        data = read(v2 if suffix == ".parquet" else written(tmp_path / "own", video=True), turn_images=False)
    held = [data[index] for index in range(4)]
    assert all(episode.frames(data.cameras[0], [0]) for episode in held)
    paths = [file.path for file in psutil.Process().open_files()]
    assert sum(str(tmp_path) in path and path.endswith(suffix) for path in paths) == 2


def test_the_format_is_found_or_the_path_explained(tmp_path, v2):
    assert len(read(tmp_path, None)) == 4
    written(tmp_path / "own")
    (tmp_path / "empty").mkdir()
    cases = {".": "several data sets", "v2/data": "only a part", "empty": "known format", "nowhere": "does not exist"}
    for name, message in cases.items():
        with pytest.raises(InputError, match=message):
            formats.check(DemoSettings(path=tmp_path / name))


def test_checking_imports_nothing_heavy_and_names_a_missing_extra(tmp_path, v2, libero_files):
    (tmp_path / "rlds").mkdir()
    (tmp_path / "rlds/dataset_info.json").touch()
    script = """
import sys
from vla_rl.cli import data, main
from vla_rl.demonstrations.formats import DemoSettings, check
for path in ("v2", "rlds", "libero_goal"):
    check(DemoSettings(path=path))
assert not {"av", "h5py", "pyarrow", "tensorflow", "torch"} & set(sys.modules)
sys.modules["tensorflow"] = None
sys.exit(main(["data", "rlds"]))
"""
    assert "pip install -e '.[tensorflow]'" in python(script, cwd=tmp_path, code=2).stderr
