"""Flow policies on each robot: grippers, cameras, and the published recipes."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from data import layouts
from flow_cases import copy_of, edit_json, golden, load, new_model, open_with
from hypothesis import given
from hypothesis import strategies as st

from helpers import call_main, in_process
from vla_rl import load_policy
from vla_rl.config.recipe import changed, load_config
from vla_rl.episode import scene_seed
from vla_rl.platforms import LIBERO
from vla_rl.protocols.naming import choose_protocol, name_protocol
from vla_rl.runs.changes import describe_config_files
from vla_rl.suite import open_suite

LIKE_LIBERO = f"{Path(__file__).with_name('flow_suites.py')}:LikeLibero"
RAW = LIBERO.model_copy(update={"gripper_raw": True})


@given(st.floats(0, 1), st.sampled_from([(-1, 1), (0.08, 0), (1, 0)]), st.booleans())
def test_a_converted_action_means_the_same_to_the_simulator(opening, ends, is_raw):
    data = LIBERO.of_data.model_copy(update={"gripper_open": ends[0], "gripper_closed": ends[1]})
    policy, action = data.model_copy(update={"gripper_raw": is_raw}), np.array([0.3] * 6 + [opening])
    converted = policy.convert(action, data)
    np.testing.assert_allclose(policy.to_env(converted), data.to_env(action), atol=1e-12)
    np.testing.assert_allclose(data.convert(converted, policy), action, atol=1e-12)
    assert ("gripper_raw" in policy.model_dump()) == is_raw


def test_demonstrations_in_any_convention_get_the_simulators_gripper(tmp_path):
    truths = layouts.episodes()
    conventions = {"turn_images": False, "drop_noops": False, "gripper_open": 1, "gripper_closed": 0}
    data = layouts.read(layouts.write_lerobot_v2(tmp_path, truths, (1, 0)), RAW, **conventions)
    for episode, truth in zip(data, truths, strict=True):
        np.testing.assert_allclose(episode.actions, layouts.simulator_actions(truth))


def test_the_expert_and_collected_data_teach_the_simulators_gripper(tmp_path):
    model = [f"{key}={value}" for key, value in new_model(tmp_path / "model", "pi0").items()]
    small = [LIKE_LIBERO, "rollout.envs_per_rank=4"]
    sft = ["sft.steps=1", "sft.batch_chunks=2", "sft.evaluate=false", "sft.held_out=0", "sft.pad_chunks=true"]
    in_process("collect", *small, "collect.source=expert", "collect.episodes=4", f"output_dir={tmp_path / 'data'}")
    data = layouts.read(tmp_path / "data", None)
    assert len(data) == 4 and all(e.actions[0, 3] == 1 and e.actions[-1, 3] == 0 for e in data)
    opening = np.concatenate([episode.actions[:, 3] for episode in data])

    for name, source in (("expert", "sft.episodes=4"), ("stored", f"demos.path={tmp_path / 'data'}")):
        done = in_process("sft", *small, *model, *sft, source, f"output_dir={tmp_path / name}")
        assert "gripper" not in done.stderr and "clip" not in done.stderr
        [statistics] = load_policy(tmp_path / name).checkpoint.statistics.values()
        assert (statistics["action"]["min"][3], statistics["action"]["max"][3]) == (-1, 1)
        assert statistics["action"]["mean"][3] == pytest.approx(1 - 2 * opening.mean(), abs=0.1)

    own = [f"model.path={tmp_path / 'stored'}", "collect.episodes=1", "collect.keep=all", "env.max_steps=4"]
    in_process("collect", *small, *own, f"output_dir={tmp_path / 'own'}")
    policy = load_policy(tmp_path / "stored")
    [stored], [raw] = (layouts.read(tmp_path / "own", p, keep_failed=True) for p in (None, policy.platform))
    seen = policy.blank_observation(raw.instructions[0])._replace(proprio=raw.proprio[0])
    seen = seen._replace(images=np.stack(raw.frames("wrist", [0])))
    [executed] = policy.decide([seen], [np.random.default_rng(scene_seed("train", 0, 0))])
    np.testing.assert_allclose(raw.actions, executed.actions, atol=1e-5)
    np.testing.assert_allclose(stored.actions[:, 3], (1 - executed.actions[:, 3]) / 2, atol=1e-5)

    (tmp_path / "other.yaml").write_text("depth: 3")
    refused = call_main("eval", LIKE_LIBERO, own[0], f"model.sizes_file={tmp_path / 'other.yaml'}", code=2)
    assert "model.sizes_file differs" in refused.stderr
    printed = call_main("train", "--dry-run", LIKE_LIBERO, own[0], *model).stdout
    assert yaml.safe_load(printed)["rollout"]["temperature"] == 1


def test_cameras_are_matched_by_name(tmp_path):
    folder, (frames, text, state) = copy_of("lerobot_pi0_libero", tmp_path), golden("lerobot_pi0_libero")[1][0]

    def rename(content):
        content["steps"][0]["config"]["rename_map"] = {
            "observation.images.wrist_image": "observation.images.image",
            "observation.images.front": "observation.images.image2",
        }

    edit_json(folder / "policy_preprocessor.json", rename)
    swapped, usual = (load("lerobot_pi0_libero", path, denoising_steps=1) for path in (folder, None))
    assert (swapped.checkpoint.camera_order, usual.checkpoint.camera_order) == ([1, 0], [0, 1])
    np.testing.assert_array_equal(swapped.predict(frames, text, state), usual.predict(frames[::-1], text, state))


def test_other_statistics_or_another_tokenizer_would_stop_a_run_from_resuming(tmp_path):
    folder, tokenizer = copy_of("openpi_pi0_libero", tmp_path), tmp_path / "tokenizer.json"
    tokenizer.write_bytes((tmp_path / "paligemma_tokenizer/tokenizer.json").read_bytes())

    def digest():
        return str(describe_config_files(open_with(folder, preset="rlinf_pi0_libero", tokenizer_path=str(tmp_path))))

    digests = [digest(), digest()]
    edit_json(next(folder.rglob("norm_stats.json")), lambda c: c["norm_stats"]["actions"]["mean"].__setitem__(0, 9))
    digests.append(digest())
    edit_json(tokenizer, lambda content: content.update(normalizer={"type": "Lowercase"}))
    assert digests[0] == digests[1] and len({*digests, digest()}) == 3


def chosen(recipe, *settings):
    config = load_config(recipe, settings)
    config = changed(config, choose_protocol(config, open_suite(config.env), None))
    return config, name_protocol(config, open_suite(config.env))


@pytest.mark.parametrize(
    ("suite", "rlinf", "lerobot"), [("spatial", 240, 280), ("object", 240, 280), ("goal", 320, 300), ("10", 480, 520)]
)
def test_each_recipe_has_its_checkpoints_protocol(suite, rlinf, lerobot, libero):
    expected = dict.fromkeys(["pi0", "pi05"], ("rlinf_pi", rlinf, 15, 256, 50))
    expected |= dict.fromkeys(["lerobot_pi05", "smolvla"], ("lerobot", lerobot, 10, 360, 10))
    for model, wanted in expected.items():
        config, protocol = chosen(f"libero_{suite}_{model}")
        env = config.env
        assert (protocol.name, env.max_steps, env.settle_steps, env.frame_size, config.eval.trials) == wanted
        assert env.settle_gripper == "open" and config.model.freeze_vlm
    assert chosen(f"libero_{suite}", "model.path=x", "model.preset=openpi_pi05_libero")[1].name == "openpi"
    assert chosen(f"libero_{suite}_smolvla", "env.frame_size=256")[1] == ("custom", ["env.frame_size=256"])


def test_rlinfs_pi_policies_drive_aloha_on_robotwin():
    path = "model.path=RLinf/RLinf-Pi05-RoboTwin-SFT-adjust_bottle"
    for task, name in (("adjust_bottle", "rlinf_pi"), ("lift_pot", "robotwin")):
        config = load_config(f"robotwin2_{task}", [path])
        keys = choose_protocol(config, open_suite(config.env), None)
        assert (keys["eval.protocol"], keys["env.embodiment"]) == (name, ["aloha-agilex"])
