"""`vla-rl replay` and train.record_groups, on the real simulators."""

import io
import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from helpers import PLUGINS, SHIPPED, add_record, call_main, fingerprint, in_process, read_metrics, read_results, vla_rl
from vla_rl import load_policy
from vla_rl.config import plugins
from vla_rl.config.recipe import load_config
from vla_rl.driver import recorded_groups
from vla_rl.driver import replay as replay_module
from vla_rl.platforms import Observation
from vla_rl.sampling import Sampling
from vla_rl.suite import open_suite

SHORT = ["deterministic=true", "env.max_steps=14", "rollout.envs_per_rank=4"]
TRAIN = ["train", "tabletop", *SHORT, "train.steps=2", "train.save_every=1", "train.groups=2"]
TRAIN += ["eval.tasks=1,3", "eval.trials=3", "eval.every=2", "shifts.eval=camera", "shifts.train=lighting"]


def with_page(module, *command):
    """What a command printed, and the comparisons on each page that it wrote."""
    with (
        mock.patch.object(module, "write_timelines", wraps=module.write_timelines) as write,
        # The view of the room would take most of the time.
        mock.patch("vla_rl.envs.tabletop.camera.room_view", lambda *_: np.zeros((80, 80, 3), np.uint8)),
    ):
        done = in_process(*command)
    return done, [call.args[3] for call in write.call_args_list]


def replay(*arguments):
    done, [comparisons] = with_page(replay_module, "replay", *arguments)
    return done, [comparison.tracks for comparison in comparisons]


def episodes(scenes, column=0):
    """As results.json lists them."""
    outcomes = [tracks[column].outcome for tracks in scenes]
    return [{"task": o.spec.task, "trial": o.spec.trial, "success": o.success, "steps": o.steps} for o in outcomes]


def first_observation(track):
    image = np.array(Image.open(io.BytesIO(track.timeline.chunks[0].images[0])))
    return Observation(image[None], track.timeline.footage.proprio[0], track.timeline.instruction)


def weights(run):
    return {file.relative_to(run): file.read_bytes() for file in run.glob("checkpoints/step_*/**/*.safetensors")}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    run = tmp_path_factory.mktemp("replayed") / "my run"
    recording = ["train.record_groups=2", "train.record_every=2"]
    return run, with_page(recorded_groups, *TRAIN, *recording, f"output_dir={run}")[1]


@pytest.fixture
def run(recorded):
    return recorded[0]


def test_each_checkpoint_repeats_its_evaluation_and_the_run_stays_as_it_was(run):
    before, start, last = fingerprint(run), json.loads((run / "results.start.json").read_text()), read_results(run)
    done, scenes = replay(run, "--checkpoint=start", "--checkpoint=2")
    assert episodes(scenes, 0) == start["episodes"] != last["episodes"] == episodes(scenes, 1)
    assert {episode["success"] for episode in start["episodes"]} == {True, False}
    assert done.stdout.count("As evaluated.") == 12 and "otherwise" not in done.stderr
    after = fingerprint(run)
    assert after.items() > before.items() and list(map(str, after.keys() - before.keys())) == [
        "replays/start_step_2.html"
    ]

    shifted = [episode for episode in last["shifts"]["camera"]["episodes"] if not episode["success"]]
    assert episodes(replay(run, "--failures", "--shift=camera")[1]) == shifted
    held_out = replay(run / "results.start.json", "--split=held_out", "--limit=2")[1]
    assert episodes(held_out) == start["held_out_scenes"]["episodes"][::3]
    assert [track.verdict for [track] in held_out] == ["As evaluated."] * 2


def test_the_timeline_is_what_the_env_and_the_policy_gave(run):
    [[track]] = replay(run, "--task=pick_green", "--trial=2", "--checkpoint=start")[1]
    suite, policy = open_suite(load_config("tabletop").env), load_policy(SHIPPED)
    seen, info = suite.scene("validation", 1, 2).reset(env := suite.make_env(1, ["wrist"]))
    states = [seen["proprio"]]
    for chunk in track.timeline.chunks:
        assert np.array_equal(Image.open(io.BytesIO(chunk.images[0])), seen["images"]["wrist"])
        predicted = policy.predict(seen["images"], info["instruction"], seen["proprio"])
        assert np.array_equal(chunk.actions, predicted[: len(chunk.actions)]) and chunk.value is None
        for action in chunk.actions:
            seen, *_ = env.step(action)
            states.append(seen["proprio"])
    assert np.array_equal(track.timeline.footage.proprio, states) and track.timeline.instruction == info["instruction"]
    logits = policy.module(**policy.processor([first_observation(track)], policy.device)).logits
    entropy = torch.distributions.Categorical(logits=logits).entropy().view(4, 4).mean(1)
    assert track.per_action("entropy")[:4] == pytest.approx(entropy.tolist(), abs=1e-4)
    at_limit = np.abs(track.actions) > 0.99
    assert np.array_equal(track.saturated[:, :3], at_limit[:, :3]) and track.saturated.any()
    assert at_limit[:, 3].any() and not track.saturated[:, 3].any()  # the gripper


def test_it_says_when_and_why_an_outcome_differs(run):
    start = run / "results.start.json"
    won = next(episode for episode in json.loads(start.read_text())["episodes"] if episode["success"])
    scene = [f"--task={won['task']}", f"--trial={won['trial']}"]
    done, _ = replay(start, *scene, "env.max_steps=3", "-o", page := run.parent / "short.html")
    for text in (done.stdout + done.stderr, page.read_text()):
        assert f"Differs from the evaluation: success after {won['steps']} actions." in text
        assert "1 of 1 episode ended otherwise" in text and "causes: env.max_steps was 14, and is now 3." in text
    [[track]] = replay(run, *scene, "env.max_steps=3", "--checkpoint=1")[1]
    assert track.verdict == ""  # step 1 was not evaluated


def test_groups_have_their_advantages_and_recording_changes_no_weight(recorded, tmp_path):
    run, pages = recorded
    assert sorted(file.name for file in run.glob("groups/*")) == ["step_000001.html", "step_000002.html"]
    rows = read_metrics(run)[1:]
    assert sum(row["groups/dropped"] for row in rows) and [row["groups/kept"] for row in rows] == [2, 2]
    for group in (comparison.tracks for page in pages for comparison in page):
        rewards = np.array([float(track.outcome.success) for track in group])
        expected = (rewards - rewards.mean()) / rewards.std(ddof=1)
        assert [track.advantage for track in group] == pytest.approx(expected, abs=1e-4) and len(group) == 4
    assert list(map(len, pages)) == [2, 2] and 'href="groups/step_000002.html"' in (run / "report.html").read_text()
    assert rows[-1]["eval/success_rate"] == pytest.approx(
        (rows[-1]["eval/task_success/1_pick_green"] + rows[-1]["eval/task_success/3_pick_yellow"]) / 2
    )
    in_process(*TRAIN, f"output_dir={tmp_path}")
    assert weights(tmp_path) == weights(run) and read_results(tmp_path)["episodes"] == read_results(run)["episodes"]


@pytest.mark.parametrize(
    ("recipe", "settings"), [("tabletop", ["model.lora_rank=2", "critic.level=action"]), ("tabletop_flow", [])]
)
def test_ppos_values(tmp_path, recipe, settings):
    job = ["train", f"{recipe}+ppo", *SHORT, *settings, "train.steps=2", "train.save_every=1", "train.episodes=2"]
    job += ["train.record_groups=1", "train.record_every=1", "eval.tasks=0", "eval.trials=2", "eval.every=0"]
    _, [_, [group]] = with_page(recorded_groups, *job, "eval.at_start=false", f"output_dir={tmp_path}")
    [sampled], (_, scenes) = group.tracks, replay(tmp_path, "--checkpoint=last", "--checkpoint=start")
    assert episodes(scenes) == read_results(tmp_path)["episodes"] and not scenes[0][1].per_action("value")
    assert len(set(sampled.per_action("advantage"))) > 1

    for track, step in ((sampled, 1), (scenes[0][0], 2)):
        checkpoint = tmp_path / "checkpoints" / f"step_{step:06}"
        [decision] = load_policy(checkpoint).decide([first_observation(track)], None, Sampling())
        x, head = torch.tensor(decision.embedding), load_file(checkpoint / "critic" / "value_head.safetensors")
        x = torch.layer_norm(x, x.shape)
        for layer in sorted(int(name.split(".")[0]) for name in head if name.endswith("weight")):
            x = head[f"{layer}.weight"] @ x
            x = torch.nn.functional.gelu(x + head[f"{layer}.bias"]) if f"{layer}.bias" in head else x
        assert track.per_action("value")[:4] == pytest.approx(np.resize(x, 4), abs=1e-4)
        entropy = track.per_action("entropy")
        assert len(entropy) == track.outcome.steps and np.isfinite(entropy).all() and len(set(entropy)) > 4


def test_an_autoregressive_policy_after_fine_tuning(tmp_path):
    model = ["model.kind=openvla", "model.attention=causal", "model.stop_token=false", "model.adapt=true"]
    job = ["sft", "tabletop", *SHORT, *model, "sft.episodes=4", "sft.steps=1", "eval.tasks=0", "eval.trials=1"]
    in_process(*job, f"output_dir={tmp_path}")
    [[track]] = replay(tmp_path)[1]
    assert track.verdict == "As evaluated." and len(track.per_action("entropy")) == track.outcome.steps
    assert "has no start to replay" in call_main("replay", tmp_path, "--checkpoint=start", code=2).stderr


def test_a_sampled_evaluation_of_a_mix_beside_another_run(run, tmp_path):
    settings = ["env.suite=tabletop_stack,tabletop", f"model.path={SHIPPED}", "env.max_steps=6,14", "eval.trials=2"]
    settings += ["eval.tasks=0,tabletop/1,tabletop/3", "eval.temperature=0.5", "deterministic=true"]
    in_process("eval", "tabletop", *settings, f"output_dir={tmp_path}")
    results = read_results(tmp_path)
    assert episodes(replay(tmp_path, "--split=train")[1]) == results["training_scenes"]["episodes"]
    _, scenes = replay(tmp_path, "--checkpoint=start", "--checkpoint", run)
    assert episodes(scenes) == results["episodes"] and len({episode["steps"] for episode in results["episodes"]}) > 2
    assert {(track.label, track.verdict) for tracks in scenes for track in tracks} == {
        ("evaluated weights", "As evaluated."),
        ("my run, step 2", ""),  # it was scored on other scenes
    }


def test_a_users_own_policy_runs_only_if_they_name_it_and_moved_weights_are_checked(tmp_path):
    kind, model = f"{PLUGINS / 'linear_policy.py'}:LinearCheckpoint", tmp_path / "model"
    model.mkdir()
    network = plugins.from_file(f"{PLUGINS / 'linear_policy.py'}:network")
    save_file(network().state_dict(), model / "model.safetensors")
    add_record(model, "tabletop")
    job = ["eval", "--val-only", "tabletop", *SHORT, "eval.trials=1", "eval.tasks=0", f"model.kind={kind}"]
    in_process(*job, f"model.path={model}", f"output_dir={(run := tmp_path / 'run')}")
    assert f"If you trust it, add: model.kind={kind}" in call_main("replay", run, code=2).stderr

    named = [run, f"model.kind={kind}", f"model.path={shutil.move(model, tmp_path / 'moved')}"]
    assert "does not exist" in call_main("replay", *named[:2], code=2).stderr
    assert episodes(replay(*named)[1]) == read_results(run)["episodes"]
    save_file(network().state_dict(), tmp_path / "moved" / "model.safetensors")
    assert "does not hold the weights that the run had" in call_main("replay", *named, code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--task=0", "does not evaluate task 0. Choose from [1,3]"),
        ("--task=pick_gren", "Did you mean 'pick_green'"),
        ("--trial=3", "numbered 0 to 2"),
        ("--checkpoint=7", "no checkpoint of step 7. Set --checkpoint to start, 1, 2 or"),
        ("--checkpoint=./nowhere", "does not exist"),
        ("--failures --shift=lighting", "its failures are unknown"),
        ("--split=train --shift=camera", "no train scenes under shifts"),
        ("--limit=0", "from 1 to"),
        ("eval.trails=2", "Did you mean 'eval.trials'"),
        ("output_dir=x", "--output"),
        ("model.path=x", "use --checkpoint"),
        ("-o run/report.html", "is not a vla-rl replay"),
        ("-o run/report.html/page.html", "not a writable folder"),
    ],
)
def test_bad_input_is_refused(run, tmp_path, refusal, arguments, message):
    shutil.copytree(run, tmp_path / "run", symlinks=True)
    assert message in refusal("replay", "run", *arguments.split())


@pytest.mark.parametrize(
    ("suite", "key"),
    [("maniskill", "env.task_file"), ("libero_plus_10,robotwin2", "env.root"), ("tabletop", "env.python")],
)
def test_code_that_a_stored_run_names_is_not_run(run, tmp_path, refusal, suite, key):
    record = shutil.copytree(run, tmp_path / "run", symlinks=True) / "run.json"
    content = json.loads(record.read_text())
    content["settings"] |= {"env.suite": suite, key: "/some code"}
    record.write_text(json.dumps(content))
    assert f"If you trust it, add: '{key}=/some code'" in refusal("replay", "run")


@pytest.mark.usefixtures("libero")
def test_libero_repeats_its_evaluation(tmp_path, tiny_checkpoint):
    """The evaluation steps whole chunks, and the replay single actions, with a frame after each."""
    suite = f"env.suite={PLUGINS / 'chaotic_libero.py'}:Chaotic"
    settings = [f"model.path={tiny_checkpoint}", "model.num_images=2", "deterministic=true", "env.max_steps=16"]
    settings += ["eval.tasks=2", "eval.trials=4", "rollout.envs_per_rank=1", f"output_dir={tmp_path}"]
    vla_rl("eval", "--val-only", "libero_spatial", suite, *settings, "in_process=true")
    printed = vla_rl("replay", tmp_path, suite, "in_process=false", "rollout.envs_per_rank=1").stdout
    evaluated = read_results(tmp_path)["episodes"]
    assert len({episode["steps"] for episode in evaluated}) > 1 and printed.count("As evaluated.") == 4
    for episode in evaluated:
        outcome = "success" if episode["success"] else "failure"
        assert f"trial {episode['trial']} | {outcome} after {episode['steps']} action" in printed
    page = (tmp_path / "replays" / "episodes.html").read_text()
    assert page.count("data:image/jpeg") == 2 * sum(-(-episode["steps"] // 8) for episode in evaluated)
    assert page.count("data:video/mp4") == 4 and "Action 6 (gripper)" in page


@pytest.mark.long
def test_two_sharded_ranks_record_groups_and_one_rank_repeats_their_evaluation(tmp_path):
    vla_rl(*TRAIN, "ranks=2", "train.record_groups=1", f"output_dir={tmp_path}")
    assert (tmp_path / "groups" / "step_000001.html").read_text().count('class="advantage"') == 4
    assert vla_rl("replay", tmp_path, "--checkpoint=start", "--checkpoint=last").stdout.count("As evaluated.") == 12
