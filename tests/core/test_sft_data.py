"""From recorded episodes to batches, in this process."""

import colorsys
import functools
import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import SHIPPED
from vla_rl import InputError
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.cli import main
from vla_rl.config.model import ModelSettings
from vla_rl.config.recipe import dotted, load_config
from vla_rl.demonstrations.augment import prepare_augmented, recolour
from vla_rl.demonstrations.lerobot_writer import write_lerobot
from vla_rl.demonstrations.loader import Loader
from vla_rl.demonstrations.order import WINDOW, Order, Visit
from vla_rl.demonstrations.recordings import RecordedEpisodes, read_recording
from vla_rl.demonstrations.statistics import choose_episodes, compute_statistics
from vla_rl.env_actor.actor import EnvActor
from vla_rl.envs.tabletop.env import TabletopEnv
from vla_rl.envs.tabletop.suite import PLATFORM
from vla_rl.episode import EpisodeSpec
from vla_rl.preflight import expert_statistics
from vla_rl.preflight.choosing import open_policy_and_demos
from vla_rl.preprocessing import Preprocessor
from vla_rl.suite import open_suite
from vla_rl.utils import images

CONFIG = load_config("tabletop", ["model.num_images=1"])


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    specs = [EpisodeSpec(i, "train", i % 4, i, (0, i), recording=folder / str(i), by_expert=True) for i in range(12)]
    replies, _ = EnvActor(dotted(CONFIG), PLATFORM, PLATFORM.preprocessor).serve(dict(enumerate(specs)))
    assert all(reply.success for reply in replies.values())
    return [spec.recording for spec in specs]


def test_a_policys_recording_replays_in_the_simulator(tmp_path):
    """So each action is beside the frame and the state from before it."""
    spec = EpisodeSpec(0, "train", 2, 5, recording=tmp_path / "episode")
    actor = EnvActor(dotted(CONFIG), PLATFORM, PLATFORM.preprocessor)
    chunks = np.random.default_rng(0).uniform(-1, 1, (8, 4, 4)).astype(np.float32)
    for command in [spec, *chunks]:
        actor.serve({0: command})
    episode, suite = RecordedEpisodes("", ["wrist"], [spec.recording])[0], open_suite(CONFIG.env)
    env = suite.make_env(2, ["wrist"])
    seen, info = suite.scene("train", 2, 5).reset(env)
    assert (episode.task, episode.instructions) == ("pick_blue", [info["instruction"]])
    assert np.array_equal(episode.actions, chunks.reshape(32, 4)) and not read_recording(spec.recording).success
    for frame, state, action in zip(episode.frames("wrist", range(32)), episode.proprio, episode.actions, strict=True):
        assert np.array_equal(frame, seen["images"]["wrist"]) and np.allclose(state, seen["proprio"], atol=1e-7)
        seen = env.step(action)[0]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(0, 99), st.integers(0, 3))
def test_an_epoch_has_every_step_and_can_begin_anywhere(lengths, seed, epoch):
    episodes = [(3 * row, length) for row, length in enumerate(lengths)]
    order, count = Order(episodes, seed), sum(-(-length // WINDOW) for length in lengths)
    visits = [order[position] for position in range((epoch + 1) * count)][-count:]
    sampled = Counter((visit.episode, step) for visit in visits for step in visit.steps)
    assert sampled.keys() == {(index, step) for index, length in episodes for step in range(length)}
    assert sampled.total() - len(sampled) < WINDOW * len(lengths)
    assert Order(episodes, seed)[(epoch + 1) * count - 1] == visits[-1]


def test_no_batch_of_a_window_favours_the_beginnings():
    order = Order([(index, 40) for index in range(100)], 0)
    assert np.mean([order[position].steps for position in range(1000)], axis=0) == pytest.approx([19.5] * 4, abs=1.5)


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=40), st.none() | st.integers(1, 3), st.floats(0, 0.5))
def test_every_task_is_learnt_and_nothing_held_out_is(names, per_task, share):
    training, held_out = choose_episodes(dict(enumerate(names)), per_task, share)
    assert not set(training) & set(held_out) and len(held_out) <= np.ceil(share * len(names))
    assert {names[index] for index in training} == set(names)
    if per_task:
        assert training == [index for index, name in enumerate(names) if names[:index].count(name) < per_task]
    else:
        assert len(training) + len(held_out) == len(names)


def test_statistics_are_those_of_the_training_episodes(recordings, monkeypatch):
    data = RecordedEpisodes("demos", ["wrist"], recordings)
    platform = PLATFORM.model_copy(update={"bounds": "quantiles", "gripper_dims": [3]})
    sft = CONFIG.sft.model_copy(update={"held_out": 0.25, "pad_chunks": False})
    found = compute_statistics(data, sft, platform)
    assert len(found.held_out) == 3 and all(starts == len(data[i].actions) - 3 for i, starts in found.training)
    assert found.statistics["action"]["mask"] == [True, True, True, False]
    monkeypatch.setattr("vla_rl.demonstrations.statistics._QUANTILE_ROWS", 40)
    sampled = compute_statistics(data, sft, platform).statistics
    for part, field in (("action", "actions"), ("proprio", "proprio")):
        rows = np.concatenate([getattr(data[index], field) for index, _ in found.training]).astype(float)
        exact = {"mean": rows.mean(0), "std": rows.std(0), "min": rows.min(0), "max": rows.max(0)}
        for name, values in (exact | {"q01": np.quantile(rows, 0.01, 0), "q99": np.quantile(rows, 0.99, 0)}).items():
            assert found.statistics[part][name] == pytest.approx(values, abs=1e-6)
        assert sampled[part]["max"] == found.statistics[part]["max"]
        assert sampled[part]["q99"] == pytest.approx(np.quantile(rows[:: -(-len(rows) // 40)], 0.99, 0), abs=1e-6)
    with pytest.raises(InputError, match=r"sft\.pad_chunks=true"):
        compute_statistics(data, sft, platform.model_copy(update={"chunk_length": 50}))


def test_an_example_is_what_a_rollout_would_show_with_the_chunk_that_follows(recordings):
    platform = PLATFORM.model_copy(update={"image_steps": ["jpeg", "lanczos", "center_crop"], "image_size": 24})
    open_data = functools.partial(RecordedEpisodes, "demos", ["wrist"], recordings)
    episode, loader = open_data()[5], Loader(open_data, platform.preprocessor, platform.chunk_length, 1)
    last = len(episode.actions) - 1
    visits = [Visit(1, [0, 1, 2, 3], (0,)), Visit(5, [2, last, 0, 4], (1,))]
    plain = loader.load(visits, augment=False)
    (seen, chunk), (_, padded) = plain.batch(0)[1], plain.batch(1)[1]
    assert np.array_equal(seen.images, list(map(platform.preprocessor, episode.frames("wrist", [2]))))
    assert np.array_equal(seen.proprio, episode.proprio[2]) and seen.instruction == "pick up the green block"
    assert np.array_equal(chunk, episode.actions[2:6]) and np.array_equal(padded, episode.actions[[last] * 4])

    augmented = loader.load(visits, augment=True)
    assert np.array_equal(augmented.actions, plain.actions) and (augmented.images != plain.images).mean() > 0.5
    assert np.array_equal(loader.load(visits[1:], augment=True).images[0], augmented.images[1])


@given(st.integers(0, 999), st.floats(-0.2, 0.2), st.floats(0.8, 1.2), st.floats(0.8, 1.2), st.floats(-0.05, 0.05))
def test_colours_change_as_in_hsv(seed, brightness, contrast, saturation, hue):
    image = np.random.default_rng(seed).choice([0, 7, 90, 128, 201, 255], (4, 5, 3)).astype(np.uint8)
    assert np.array_equal(recolour(image, 0, 1, 1, 0), image)
    pixels = (image.reshape(-1, 3) / 255 + brightness).clip(0, 1)
    pixels = ((pixels - pixels.mean(0)) * contrast + pixels.mean(0)).clip(0, 1)
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels]
    expected = np.array([colorsys.hsv_to_rgb((h + hue) % 1, min(s * saturation, 1), v) for h, s, v in hsv]) * 255
    assert np.abs(recolour(image, brightness, contrast, saturation, hue).reshape(-1, 3) - expected).max() < 0.51


def test_only_a_platform_that_crops_gets_random_crops(monkeypatch):
    corners, crop, image = [], images.crop, np.zeros((20, 30, 3), np.uint8)
    monkeypatch.setattr(images, "crop", lambda *arguments: corners.append(arguments[2:]) or crop(*arguments))
    rng = np.random.default_rng(0)
    assert prepare_augmented(image, Preprocessor(16, ("lanczos",)), rng).shape == (16, 16, 3) and not corners
    for _ in range(50):
        prepare_augmented(image, Preprocessor(16, ("center_crop",)), rng)
    assert 0 <= np.min(corners) < 0.005 and 0.046 < np.max(corners) <= 1 - 0.9**0.5


def test_the_demonstrations_give_the_checkpoint_its_statistics(recordings, tmp_path, refusal):
    (tmp_path / "mine").mkdir()
    write_lerobot(
        tmp_path / "mine", [read_recording(recording)._replace(proprio=None) for recording in recordings], PLATFORM, 16
    )
    assert "model.use_proprio=false" in refusal("sft", "tabletop", "demos.path=mine")
    assert "does not exist" in refusal("sft", "tabletop", "demos.path=yours")
    assert "already holds a data set" in refusal("collect", "tabletop", "output_dir=mine")

    config = load_config(
        "tabletop", ["demos.path=mine", "model.use_proprio=false", "sft.demos_per_task=1"]
    )  # new weights
    checkpoint, found = open_policy_and_demos(config, open_suite(config.env), download=False)
    assert checkpoint.folder == SHIPPED and [index for index, _ in found.training] == [0, 1, 2, 3]
    assert checkpoint.statistics == {"mine": found.statistics} and checkpoint.settings.unnorm_key == "mine"


def test_a_checkpoint_without_the_recipes_statistics_can_be_planned_for_sft(capsys):
    settings = ["tabletop", "model.unnorm_key=not_there_yet", "demos.path=anywhere"]
    assert main(["plan", *settings, "--job", "sft"]) == main(["download", *settings]) == 0
    assert main(["plan", *settings]) == 2 and "no unnorm_key 'not_there_yet'" in capsys.readouterr().err


def test_an_adapter_keeps_its_statistics_on_a_platform_with_ranges_of_its_own(tmp_path):
    platform = PLATFORM.model_copy(update={"action_low": [-5] * 4, "action_high": [5] * 4})
    (tmp_path / "robot.yaml").write_text(platform.to_yaml())
    given = ModelSettings(path=str(SHIPPED), platform=str(tmp_path / "robot.yaml"), adapt=True, lora_rank=2)
    statistics = {part: {"min": [-0.1] * 4, "max": [0.1] * 4} for part in ("action", "proprio")}
    trained = open_checkpoint(given, statistics_for=lambda _: ("demos", statistics))
    (saved := tmp_path / "saved").mkdir()
    for name, content in trained.config_files().items():
        (saved / name).write_bytes(content)
    trained.write_record(saved, base=trained.as_base(trained.sha256()))
    assert open_checkpoint(ModelSettings(path=str(saved))).base.statistics == {"demos": statistics}


def test_a_new_models_statistics_leave_out_an_episode_with_a_simulator_fault(tmp_path, monkeypatch):
    step, calls = TabletopEnv.step, itertools.count()

    def fails_once(self, action):
        observation, *rest = step(self, action)
        return observation | {"proprio": np.full(4, np.nan)} if next(calls) == 2 else observation, *rest

    monkeypatch.setattr(TabletopEnv, "step", fails_once)
    settings = dotted(load_config("tabletop", ["sft.episodes=4", "train.tasks=[0]"]))
    statistics = json.loads(expert_statistics.measure(settings, PLATFORM.model_dump(), str(tmp_path)).detail)
    assert statistics["num_trajectories"] == 3 and np.isfinite(list(statistics["proprio"].values())).all()
