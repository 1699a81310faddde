"""Flow policies with real programs: LIBERO, RoboTwin, lerobot, openpi-client, and a mock of the Hub."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from data import layouts
from flow_cases import CASES, copy_of, folder_of, golden, load, shared
from runs.test_download import files_of, hub

from helpers import ROOT, call_main, in_process, need, read_metrics, read_results, run, save_policy, vla_rl
from vla_rl import load_policy
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.config.model import read_model_settings
from vla_rl.demonstrations.lerobot_writer import write_lerobot
from vla_rl.platforms import LIBERO, find_platform

pytestmark = pytest.mark.long
HERE, LEROBOT = Path(__file__).parent, ROOT / ".venv/writers/lerobot-flow"
ONE_EPISODE = ["eval.tasks=[0]", "eval.trials=1", "rollout.envs_per_rank=1"]
ONE_STEP = ["train.steps=1", "train.groups=1", "algorithm.group_size=2", "algorithm.filter=false"]
ONE_STEP += [f"algorithm.reward={HERE / 'flow_reward.py'}:reward", "eval.at_start=false", "eval.every=0", *ONE_EPISODE]


def simulate(*arguments, **options):
    """A simulator that renders gets a process of its own, so this starts Ray."""
    return vla_rl(*arguments, "in_process=true", **options)


def keys_of(case):
    return [f"model.path={folder_of(case)}", *(f"model.{key}={value}" for key, value in CASES[case].items())]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("lerobot_smolvla_libero", []),
        ("lerobot_pi0_libero", ["model.lora_rank=2"]),
        ("lerobot_pi05_libero", ["model.freeze_vlm=true"]),
    ],
)
def test_lerobot_opens_an_export_after_rl_and_predicts_the_same_actions(case, options, libero, tmp_path):
    need((LEROBOT / "installed").exists(), "tests/writers.sh has not been run")
    job = ["libero_goal", *keys_of(case), *options, *ONE_STEP, "env.max_steps=2", "train.lr=1e-2"]
    simulate("train", *job, f"output_dir={tmp_path / 'run'}")
    call_main("export", tmp_path / "run", export := tmp_path / "export")
    for name in ("paligemma_tokenizer", "smolvlm_backbone"):  # the tiny checkpoints name these in place of Hub ids
        (tmp_path / name).symlink_to(shared("checkpoints", name))

    arrays, [(frames, text, state), _] = golden(case)
    np.savez(tmp_path / "in.npz", frames=frames, instruction=text, state=state, noise=(noise := arrays["noise"][0]))
    script = [HERE / "in_lerobot.py", export, tmp_path / "in.npz", tmp_path / "out.npy"]
    run(LEROBOT / "bin/python", *script, cwd=export, env={"HF_HOME": tmp_path / "hub"})
    before, after = (policy.predict(frames, text, state, noise=noise) for policy in (load(case), load_policy(export)))
    theirs = np.load(tmp_path / "out.npy")
    print(f"{case}: lerobot differs by {np.abs(theirs - after).max():.2g}; RL by {np.abs(after - before).max():.2g}")
    np.testing.assert_allclose(theirs, after, atol=1e-3)
    assert np.abs(after - before).max() > 0.02


@pytest.mark.parametrize("case", ["openpi_pi0_libero", "lerobot_smolvla_libero"])
def test_openpi_client_repeats_an_evaluation_on_libero_action_for_action(case, libero, tmp_path):
    need(importlib.util.find_spec("openpi_client"), "openpi-client is not installed; tests/run.sh installs it")
    logs, model = [tmp_path / "evaluated", tmp_path / "served"], [*keys_of(case), "model.executed_actions=5"]
    job = [f"{HERE / 'flow_suites.py'}:LoggedLibero", *model, "eval.tasks=[7]", "eval.trials=2", "env.max_steps=15"]
    job += ["eval.protocol=lerobot"] * case.startswith("lerobot")
    job += ["deterministic=true", "rollout.envs_per_rank=1", f"output_dir={tmp_path / 'run'}"]
    simulate("eval", "--val-only", *job, env={"ACTION_LOG": logs[0]})

    command = [
        sys.executable,
        "-u",
        "-m",
        "vla_rl",
        "serve",
        folder_of(case),
        *model[1:],
        "--deterministic",
        "--port=0",
    ]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            options = [tmp_path / "run/config.yaml", "--results", tmp_path / "run", "--server-log", tmp_path / "log"]
            environment = {"ACTION_LOG": logs[1], "no_proxy": "127.0.0.1"}
            printed = run(sys.executable, ROOT / "examples/openpi_client.py", *options, env=environment).stdout
        finally:
            server.terminate()
    assert "2 of 2 episodes equal" in printed and "Warning" not in printed
    evaluated, served = (log.read_text().splitlines() for log in logs)
    assert served == evaluated and len(set(served)) == 6


def test_a_hub_id_needs_no_settings(libero, tmp_path):
    name, tiny = "RLinf/RLinf-Pi05-LIBERO-SFT", "openpi_pi05_libero"
    smolvla, backbone = copy_of("lerobot_smolvla_libero", tmp_path), "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    for file in smolvla.glob("*.json"):
        file.write_text(file.read_text().replace("../smolvlm_backbone", backbone))
    folders = {name: folder_of(tiny), "google/paligemma-3b-pt-224": tmp_path / "paligemma_tokenizer/"}
    folders |= {"HuggingFaceVLA/smolvla_libero": smolvla, backbone: tmp_path / "smolvlm_backbone"}
    repos, fetched = {repo: files_of(folder.resolve()) for repo, folder in folders.items()}, set()
    repos[backbone]["model.onnx"] = b"never needed"
    recipes, env = {"libero_10_pi05": (10, 4, "rlinf_pi"), "libero_goal_smolvla": (1, 10, "lerobot")}, {}
    env["HF_HOME"] = tmp_path / "hf"
    with hub(repos, fetched) as address:
        for recipe in recipes:
            vla_rl("download", recipe, env=env | {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": 0})
    assert "model.onnx" not in fetched
    for recipe, (executed, steps, protocol) in recipes.items():
        output = tmp_path / recipe
        simulate("eval", recipe, *ONE_EPISODE, "env.max_steps=2", f"output_dir={output}", env=env)
        config = yaml.safe_load((output / "config.yaml").read_text())
        assert (config["model"]["executed_actions"], config["model"]["denoising_steps"]) == (executed, steps)
        assert config["eval"]["protocol"] == protocol and read_results(output)["protocol"]["name"] == "custom"
        assert "gripper" not in " ".join(read_results(output)["warnings"])


def test_collect_and_sft_on_libero(libero, tmp_path):
    expert = ["collect.source=expert", "collect.episodes=1", "train.tasks=[7]", "rollout.envs_per_rank=1"]
    fast = ["env.fidelity=fast", "env.fast_frame_size=32", "env.max_steps=60", "collect.keep=all"]
    simulate("collect", "libero_goal", *expert, *fast, f"output_dir={tmp_path / 'data'}")
    sft = [f"demos.path={tmp_path / 'data'}", "sft.steps=1", "sft.batch_chunks=1", "sft.evaluate=false"]
    sft += ["sft.statistics=demos", "sft.pad_chunks=true", "demos.keep_failed=true"]
    in_process("sft", "libero_goal", *keys_of("openpi_pi05_libero"), *sft, f"output_dir={tmp_path / 'sft'}")
    [statistics] = load_policy(tmp_path / "sft").checkpoint.statistics.values()
    assert (statistics["action"]["q01"][6], statistics["action"]["q99"][6]) == (-1, 1)
    own = [f"model.path={tmp_path / 'sft'}", *expert[1:], *fast, "env.max_steps=7"]
    simulate("collect", "libero_goal", *own, f"output_dir={tmp_path / 'own'}")
    assert layouts.read(tmp_path / "own", LIBERO, keep_failed=True)[0].actions.shape == (7, 7)


def test_eval_and_collect_on_robotwin(robotwin, tmp_path):
    job = ["robotwin2_handover_block", *keys_of("openpi_pi05_aloha"), "env.max_steps=2", "env.screen_seeds=false"]
    simulate("eval", *job, *ONE_EPISODE, f"output_dir={tmp_path / 'eval'}")
    assert read_results(tmp_path / "eval")["protocol"]["settings"]["env.embodiment"] == ["aloha-agilex"]
    options = ["collect.episodes=1", "collect.keep=all", "rollout.envs_per_rank=1"]
    simulate("collect", *job, *options, f"output_dir={tmp_path / 'data'}")
    assert layouts.read(tmp_path / "data", find_platform("aloha"), keep_failed=True)[0].actions.shape == (2, 14)


@pytest.mark.parametrize("case", ["lerobot_smolvla_libero", "openpi_pi05_libero"])
def test_sft_and_export_for_a_users_robot(case, tmp_path):
    (arm := tmp_path / "arm.yaml").write_text("{action_size: 6, proprio_size: 6, chunk_length: 4, cameras: [front]}")
    truths = [truth._replace(actions=50 + 40 * truth.actions) for truth in layouts.episodes(find_platform(str(arm)))]
    (tmp_path / "bench").mkdir()
    write_lerobot(tmp_path / "bench", layouts.recordings(truths), find_platform(str(arm)), 30)
    job = [*keys_of(case), f"model.platform={arm}", "model.num_images=1", f"demos.path={tmp_path / 'bench'}"]
    job += ["sft.steps=1", "sft.batch_chunks=2", "sft.evaluate=false", "sft.pad_chunks=true"]
    in_process("sft", "real_robot", *job, f"output_dir={tmp_path / 'run'}")
    call_main("export", tmp_path / "run", tmp_path / "export")
    inputs = {"front": layouts.image(0, 48, 64)}, "open the drawer", np.zeros(6)
    trained, exported = (load_policy(tmp_path / name).predict(*inputs) for name in ("run", "export"))
    np.testing.assert_array_equal(trained, exported)
    assert trained.shape[1] == 6 and abs(np.median(trained) - 50) < 40


def test_a_full_size_smolvla_makes_a_training_step_on_libero(libero, tmp_path):
    keys = {"kind": "flow", "architecture": "smolvla", "platform": "libero", "num_images": 2, "predicted_actions": 50}
    keys["tokenizer_path"] = str(shared("checkpoints", "smolvlm_backbone"))
    policy = open_checkpoint(read_model_settings({f"model.{key}": value for key, value in keys.items()})).load()
    assert sum(weight.numel() for weight in policy.module.parameters()) > 450e6
    before = policy.module.expert.action_out_proj.weight.detach().clone()
    (start := tmp_path / "start").mkdir()
    save_policy(policy, start)
    del policy
    job = ["libero_spatial_smolvla_24gb", f"model.path={start}", *ONE_STEP, "env.max_steps=10", "device=cpu"]
    job += ["train.micro_batch_chunks=1"]  # measuring the largest one takes many minutes on a CPU
    simulate("train", *job, f"output_dir={tmp_path / 'run'}")
    assert read_metrics(tmp_path / "run")[-1]["update/grad_norm"] > 0
    assert not load_policy(tmp_path / "run").module.expert.action_out_proj.weight.equal(before)
