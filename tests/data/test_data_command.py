import numpy as np
import pytest
from data import layouts
from PIL import Image

from helpers import fingerprint
from vla_rl.cli import main
from vla_rl.demonstrations import lerobot_writer, summary
from vla_rl.platforms import LIBERO

TRUTH = layouts.episodes()


def first_tile(file):
    """Its corners: top left, top right and bottom left."""
    top, side = 3 * summary._LINE + 2 * summary._GAP, summary._TILE - 1
    return np.asarray(Image.open(file))[[top, top, top + side], [summary._GAP, summary._GAP + side, summary._GAP]]


def test_the_summary_and_the_sheet_show_what_training_would_see(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = layouts.write_libero(tmp_path / "goal", TRUTH, original=False)
    before = fingerprint(folder)
    assert main(["data", "goal"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    low, high = (bound(np.vstack([truth.actions for truth in TRUTH])[:, 2]) for bound in (min, max))
    facts = ("LIBERO HDF5, regenerated", "Episodes 4", "Frames 33, from 5 to 12", "2 open_the_drawer", "180 degrees")
    for fact in (*facts, "agentview (64 x 64)", "start of 100%", f"action 2 {low:.4g} {high:.4g}"):
        assert fact in said
    upright = TRUTH[0].frames["agentview"][0][[0, 0, -1], [0, -1, 0]]
    np.testing.assert_array_equal(first_tile("goal-sheet.png"), upright)
    assert fingerprint(folder) == before

    assert main(["data", "goal", "demos.turn_images=false", "demos.gripper_open=1", "demos.gripper_closed=-1"]) == 0
    assert "the right way round?" in capsys.readouterr().out
    assert (first_tile("goal-sheet.png") != upright).any()


def test_open_questions_come_with_the_sheet(tmp_path, capsys):
    truths = [truth._replace(instruction="wipe\x1b[2J\nit") for truth in TRUTH]
    folder, sheet = layouts.write_lerobot_v2(tmp_path / "v2", truths, gripper=(1, 0)), tmp_path / "new/sheet.png"
    assert main(["data", str(folder), "--platform", "libero", "--sheet", str(sheet)]) == 0
    said = capsys.readouterr().out
    assert "demos.turn_images=true" in said and "episodes start at 1" in said and "wipe [2J it" in said
    assert sheet.exists()


def test_a_missing_video_is_found_though_it_is_not_on_the_sheet(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(lerobot_writer, "_FILE_BYTES", 1)
    monkeypatch.setattr(summary, "_SHEET_ROWS", 2)
    (tmp_path / "own").mkdir()
    lerobot_writer.write_lerobot(tmp_path / "own", layouts.recordings(TRUTH), LIBERO, 20, video=True)
    next(tmp_path.glob("own/videos/*hand/*/file-003.mp4")).unlink()
    assert "file-003.mp4 is missing" in refusal("data", "own")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sheet", "v2/sheet.png"], "would be inside the data set"),
        (["--sheet", "notes.txt"], "does not end in .png"),
        (["--sheet", "file/sheet.png"], "Cannot write"),
        (["--platform", "aloha"], "does not fit the platform aloha"),
        (["demos.turn_image=true"], "Did you mean 'demos.turn_images'"),
        (["demos.gripper_open=1"], "Give both"),
    ],
)
def test_bad_input_is_refused(tmp_path, refusal, words, message):
    layouts.write_lerobot_v2(tmp_path / "v2", TRUTH)
    (tmp_path / "file").touch()
    assert message in refusal("data", "v2", *words)
