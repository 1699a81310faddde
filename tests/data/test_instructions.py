"""Each episode is trained on with its own instruction, and one that has none is left out and counted."""

import json
import re

import h5py
import pyarrow.parquet as pq
import pytest
from data import layouts
from data.layouts import episodes, read

from helpers import PLUGINS
from vla_rl.cli import main
from vla_rl.config.schema import SftSettings
from vla_rl.demonstrations.libero_prompts import libero_prompt
from vla_rl.demonstrations.statistics import compute_statistics
from vla_rl.errors import InputError
from vla_rl.platforms import ALOHA, LIBERO

TRUTH = episodes(size=(128, 128))
ALL_OF_THEM = SftSettings(held_out=0, pad_chunks=True)


def libero_file(folder, name, recorded, **attributes):
    layouts.write_libero(folder, [TRUTH[0]._replace(task=name, instruction=recorded)], original=recorded is not None)
    with h5py.File(folder / f"{name}_demo.hdf5", "a") as file:
        file["data"].attrs.update(attributes)
    return folder


@pytest.mark.parametrize(
    ("name", "recorded", "keys", "expected"),
    [
        ("SPOT_3_4", "put the milk in the basket", {}, "put the milk in the basket"),
        ("SPOT_3_4", "put the milk in the basket", {"name_is_instruction": True}, "SPOT 3 4"),
        ("KITCHEN_SCENE1_my_first_try", "wipe the stove", {}, "wipe the stove"),
        (
            "put_the_cream_cheese_in_the_bowl",
            "put the cream cheese on the bowl",
            {},
            "put the cream cheese in the bowl",
        ),
        ("put_the_cream_cheese_in_the_bowl", "drop the cheese in", {}, "drop the cheese in"),
        ("KITCHEN_SCENE3_turn_on_the_stove", None, {}, "turn on the stove"),
        ("SPOT_3_4", None, {}, ""),
        ("SPOT_3_4", None, {"instruction": "wipe the stove"}, "wipe the stove"),
    ],
)
def test_a_libero_file_gives_the_instruction_of_its_task(tmp_path, name, recorded, keys, expected):
    episode = read(libero_file(tmp_path, name, recorded), **keys)[0]
    assert episode.instructions == [expected] and bool(len(episode.actions)) == bool(expected)


def test_libero_demonstrations_are_prompted_as_their_evaluation_is(tmp_path, libero):
    from vla_rl.envs.libero import benchmark
    from vla_rl.envs.libero.tasks import find_tasks

    for task in (task for suite in benchmark.HORIZONS for task in find_tasks(suite, None)):
        recorded = re.findall(r":language ([^)]*)", task.bddl)[0].lower()
        assert libero_prompt(task.name, recorded) == task.instruction
    text = re.sub(r":language [^)]*", ":language Slide the  Bowl over", (PLUGINS / "bowl_on_plate.bddl").read_text())
    (tmp_path / "own_task.bddl").write_text(text)
    [own] = find_tasks("libero_goal", tmp_path / "own_task.bddl")
    folder = libero_file(tmp_path / "demos", "own_task", "slide the bowl over", bddl_file_content=text)
    assert read(folder)[0].instructions == [own.instruction] == ["Slide the Bowl over"]


@pytest.mark.parametrize("blank", ["", " ", None])
def test_unlabelled_lerobot_episodes_are_left_out_and_counted(tmp_path, capsys, blank):
    truths = [truth._replace(instruction=blank) if number % 2 else truth for number, truth in enumerate(TRUTH)]
    folder = layouts.write_lerobot_v2(tmp_path / "v2", truths)
    found = compute_statistics(read(folder, turn_images=False), ALL_OF_THEM, LIBERO)
    assert [index for index, _ in found.training] == [0, 2] and found.statistics["num_transitions"] == 7 + 5
    assert "2 of 4 episodes, which have no instruction" in found.warnings[0]
    assert main(["data", str(folder), "--sheet", str(tmp_path / "sheet.png")]) == 0
    assert found.warnings[0] in capsys.readouterr().out

    given = read(folder, turn_images=False, instruction="tidy up")
    assert [episode.instructions[0] for episode in given] == [
        "turn on the stove",
        "tidy up",
        "open the drawer",
        "tidy up",
    ]
    assert (
        len(compute_statistics(read(folder, turn_images=False, keep_unlabelled=True), ALL_OF_THEM, LIBERO).training)
        == 4
    )


def test_data_with_no_label_at_all_is_refused_unless_another_column_has_one(tmp_path, refusal):
    folder = layouts.write_lerobot_v2(tmp_path / "v2", [truth._replace(instruction="") for truth in TRUTH])
    assert 'demos.instruction="..."' in refusal("data", "v2")
    for file in folder.rglob("*.parquet"):
        table = pq.read_table(file)
        pq.write_table(table.append_column("language_instruction", [[file.stem] * len(table)]), file)
    assert read(folder, None)[1].instructions == ["episode_000001"]


def test_unlabelled_robotwin_episodes_are_left_out_and_counted(tmp_path):
    layouts.write_robotwin(tmp_path, episodes(ALOHA, (16, 16)))
    (tmp_path / "lift_pot/demo_clean/instructions/episode20.json").unlink()
    (tmp_path / "lift_pot/demo_clean/instructions/episode29.json").write_text(json.dumps({"seen": [], "unseen": ["a"]}))
    assert "2 of 4 episodes" in compute_statistics(read(tmp_path, ALOHA), ALL_OF_THEM, ALOHA).warnings[0]
    with pytest.raises(InputError, match="no episode to learn from"):
        compute_statistics(read(tmp_path / "lift_pot", ALOHA), ALL_OF_THEM, ALOHA)


def test_one_unlabelled_file_in_robotwins_current_layout_does_not_refuse_the_rest(tmp_path):
    layouts.write_robotwin_pairs(tmp_path, episodes(ALOHA, (16, 16)))
    for number, path in enumerate(sorted(tmp_path.rglob("*.hdf5"), key=lambda path: path.name)[2:]):
        with h5py.File(path, "r+") as file:
            del file["instructions"]
            file.update({"instructions": "[]"} if number else {})
    assert "2 of 4 episodes" in compute_statistics(read(tmp_path, ALOHA), ALL_OF_THEM, ALOHA).warnings[0]


def test_episodes_that_are_too_short_are_counted(tmp_path):
    found = compute_statistics(read(layouts.write_libero(tmp_path, TRUTH, original=False)), SftSettings(), LIBERO)
    assert "2 of 4 episodes, which are shorter than a chunk of 8" in found.warnings[0]
