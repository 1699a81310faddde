"""`vla-rl plan`, the refusal of a job that cannot fit, the recipes for given GPUs, and the store of records."""

import json
import math
import os
import re
import shutil
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import SHARED, SHIPPED, add_record, need, python
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.cli import main
from vla_rl.config.model import ModelSettings
from vla_rl.config.recipe import HARDWARE, changed, config_from, dotted, load_config
from vla_rl.errors import MachineError, RunError
from vla_rl.jobs import SFT, TRAIN
from vla_rl.learner.rollout.records import RecordStore, Spilled, recall
from vla_rl.machine.hardware import Hardware
from vla_rl.machine.host import Allowance, Machine
from vla_rl.preflight.fitting import choose_sharding, fit_envs
from vla_rl.preflight.memory import MemoryEstimator, tensors_of
from vla_rl.preflight.plan import plan_job
from vla_rl.suite import open_suite
from vla_rl.utils.limits import GIB

METADATA = SHARED / "model" / "published_metadata"


@pytest.fixture
def seven_b(tmp_path):
    """The published 7B checkpoint's config files, for the tabletop's robot, and none of its weights."""
    need(METADATA.is_dir(), "the reference data in ../shared is absent")
    folder = tmp_path / "7b"
    shutil.copytree(SHIPPED, folder, ignore=shutil.ignore_patterns("*.safetensors", "vla_rl.json", "platform.yaml"))
    add_record(folder)
    for name in ("config.json", "model.safetensors.index.json"):
        shutil.copyfile(METADATA / name, folder / name)
    (folder / "platform.yaml").write_text((SHIPPED / "platform.yaml").read_text().replace("size: 32", "size: 224"))
    return folder


@pytest.fixture
def libero_7b(seven_b):
    (seven_b / "platform.yaml").unlink()
    shutil.copyfile(METADATA / "dataset_statistics.json", seven_b / "dataset_statistics.json")
    return [f"model.path={seven_b}", "model.unnorm_key=null"]


def tensors(checkpoint, *settings):
    config = load_config("tabletop", ["ranks=8", "device=cuda", "precision=bf16", *settings])
    return tensors_of(config, TRAIN, checkpoint)


def test_the_sizes_are_those_of_the_published_model(libero_7b, seven_b):
    shapes = json.loads((METADATA / "shapes_7b.json").read_text())
    checkpoint = open_checkpoint(ModelSettings(path=str(seven_b)))
    assert tensors(checkpoint).parameters == sum(map(math.prod, shapes.values()))
    rollout = tensors(checkpoint).on_device()["rollout"]
    assert (rollout["weights"] + rollout["Adam"] + rollout["gathered weights"]) / GIB == pytest.approx(24.6, abs=0.1)


@pytest.mark.parametrize("settings", [{}, {"head": "l1", "adapt": True}, {"use_proprio": False}])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_counts_are_those_of_the_loaded_model(settings, frozen):
    from vla_rl.checkpoints.lora import Adapter

    checkpoint = open_checkpoint(ModelSettings(path=str(SHIPPED), platform="tabletop", lora_rank=4, **settings))
    policy, option = checkpoint.load(), f"memory.freeze_vision={frozen}"
    if frozen:
        policy.freeze_vision()

    def trained():
        return sum(weight.numel() for weight in policy.module.parameters() if weight.requires_grad)

    assert tensors(checkpoint).parameters == sum(weight.numel() for weight in policy.module.parameters())
    assert tensors(checkpoint, option).trained == trained()
    Adapter.new(policy)
    # With model.adapt, the plan cannot know whether the proprio projector is new, and takes it to be.
    assert 0 <= tensors(checkpoint, option, "model.lora_rank=4").trained - trained() <= 4500 * ("adapt" in settings)


@pytest.mark.parametrize("recipe", HARDWARE)
def test_each_recipe_fits_its_gpus(libero_7b, recipe, capsys):
    gpus, memory = re.findall(r"\d+", recipe)
    assert main(["plan", f"libero_spatial+{recipe}", *libero_7b, "--gpus", gpus, "--gpu-memory", memory]) == 0
    out = capsys.readouterr().out
    assert "simulators" in out and f"of {memory}.0 GiB on each GPU" in out


def planned(recipe, libero_7b, capsys, *words):
    assert main(["plan", recipe, *libero_7b, *words]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("recipe", "machine", "sharding"),
    [
        ("8x80gb", "--gpus 8 --gpu-memory 80", (8, 1)),
        ("8x80gb", "--gpus 32 --gpu-memory 80", (8, 1)),
        ("8x32gb", "--gpus 16 --gpu-memory 32", (8, 2)),
        ("8x80gb", "--gpus 8 --gpus-per-host 1 --gpu-memory 80", (2, 3)),
    ],
)
def test_it_shards_as_little_as_the_gpus_allow(libero_7b, capsys, recipe, machine, sharding):
    out = planned(f"libero_spatial+{recipe}", libero_7b, capsys, *machine.split())
    assert "memory.shard_group={} memory.zero_stage={}".format(*sharding) in out


def test_it_gives_the_time_and_the_disk(libero_7b, capsys):
    def plan(*words):
        return planned("libero_10+8x80gb", libero_7b, capsys, "--gpus", "8", "--gpu-memory", "80", *words)

    # 512 episodes of 52 chunks, at 14.6 TFLOP each, on 8 GPUs.
    minutes = float(re.findall(r"update (\S+) min", plan("--tflops", "100"))[0])
    assert minutes == pytest.approx(512 * 52 * 14.6 / 8 / 100 / 60, rel=0.03) and "a guess for an H100" in plan()
    assert "up to 241 GB for the whole run, which keeps 2 of its 8 checkpoints" in plan()
    assert "up to 422 GB for the whole run, which keeps 8 of its 8" in plan("train.keep_checkpoints=99")


def test_only_grpo_assumes_that_groups_are_dropped(capsys):
    for recipe, drops in (("tabletop", True), ("tabletop+ppo", False)):
        assert ("of groups kept" in planned(recipe, [], capsys, "--tflops", "1")) == drops


def test_the_flops_are_those_of_a_pass(libero_7b, seven_b):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from vla_rl.models.openvla_oft.configuration import OpenVLAOFTConfig
    from vla_rl.models.openvla_oft.modeling import OpenVLAOFT

    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        ids = torch.ones(1, 32, dtype=torch.int64)
        OpenVLAOFT(OpenVLAOFTConfig()).requires_grad_(False)(ids, ids, torch.empty(1, 6, 224, 224))
    flops = open_checkpoint(ModelSettings(path=str(seven_b))).sizes(2).flops
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.03)


def test_envs_beyond_eight_never_cost_the_update_its_stage(libero_7b):
    config = load_config("libero_10+8x80gb", [*libero_7b, "device=cuda"])
    checkpoint, suite = open_checkpoint(config.model), open_suite(config.env)
    job = changed(config, Hardware(256, 8).plan(config, 1))

    def envs_and_stage(gib):
        def fits(job):
            return MemoryEstimator(TRAIN, suite, checkpoint).estimate(job).gpu_peak <= gib * GIB

        trimmed = fit_envs(job, fits)
        return trimmed.rollout.envs_per_rank, choose_sharding(trimmed, 8, fits)["memory.zero_stage"]

    assert envs_and_stage(141) == (32, 1)
    envs, stage = envs_and_stage(80)
    assert 16 <= envs < 32 and stage == 1


@pytest.mark.parametrize(
    ("machine", "option"),
    [
        ("--gpus 1 --gpu-memory 24 --host-memory 64", "model.lora_rank=32"),
        ("--gpus 8 --gpu-memory 24", "memory.offload=optimizer"),
        ("--gpus 8 --gpu-memory 34", "memory.activation_checkpointing=true"),
    ],
)
def test_the_settings_that_it_names_make_it_fit(libero_7b, machine, option, capsys):
    command = ["plan", "libero_spatial", *libero_7b, *machine.split()]
    assert main(command) == 1
    fix = capsys.readouterr().err.partition("It fits with: ")[2].split()
    assert option in fix and main(command + fix) == 0


def test_a_gpu_smaller_than_the_weights_has_no_fix_and_needs_no_torch(libero_7b):
    command = ["plan", "libero_spatial", *libero_7b, "--gpus", "8", "--gpu-memory", "12"]
    done = python(f"import sys, vla_rl.cli; assert vla_rl.cli.main({command}) == 1 and 'torch' not in sys.modules")
    assert "No setting makes it fit" in done.stderr


def test_a_job_that_cannot_fit_is_refused_unless_told(seven_b, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a, 0, 24000, RTX'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    hardware = Hardware(8, 1, machine=Machine(Allowance(8, ""), Allowance(64 * GIB, ""), None, 8192, 8 * GIB))

    def notices(recipe, *settings):
        config = load_config(recipe, [f"model.path={seven_b}", f"output_dir={tmp_path / 'run'}", *settings])
        return "".join(plan_job(config, TRAIN, hardware).notices)

    for device, where in (("cuda", "a GPU, which has 23.4"), ("cpu", "this host, which has 64.0")):
        with pytest.raises(MachineError, match=rf"(?s){where} GiB free.*lora_rank=32.*memory\.check=false"):
            notices("tabletop", f"device={device}")
        assert where in notices("tabletop", f"device={device}", "memory.check=false")
    assert "needs about" not in notices("tabletop+1x24gb", "device=cuda")


def test_fine_tuning_without_validation_needs_no_memory_for_simulators(seven_b):
    machine = ["ranks=8", "device=cuda", "precision=bf16", "rollout.envs_per_rank=8", "rollout.envs_per_actor=1"]
    checkpoint = open_checkpoint(ModelSettings(path=str(seven_b)))
    for validates in (True, False):
        config = load_config("tabletop", [*machine, "demos.path=any", f"sft.evaluate={validates}"])
        suite = open_suite(config.env)
        suite.actor_gpu_gib = 1
        needs = MemoryEstimator(SFT, suite, checkpoint).estimate(config)
        assert needs.gpu["update"]["simulators"] == 8 * GIB * validates
        assert bool(needs.host["update"]["simulators"]) == validates


def test_a_recipe_for_gpus_goes_on_a_name_a_file_or_a_base(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: libero_10+1x24gb\nmodel: {lora_rank: 8}")
    config = load_config(f"{tmp_path / 'mine.yaml'}+8x32gb")
    assert (config.env.suite, config.model.lora_rank, config.memory.offload) == ("libero_10", 8, "optimizer")
    assert dotted(config)["train.micro_batch_chunks"] == "auto" and config_from(dotted(config)).train == config.train


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("plan 1x24gb", "as in libero_spatial+1x24gb"),
        ("plan tabletop+2x24gb", "Did you mean '1x24gb'"),
        ("plan tabletop --gpus -1", "--gpus -1 is out of range"),
        ("plan tabletop --gpus 1 --gpu-memory nan", "out of range"),
        ("plan tabletop --gpu-memory 24", "Add --gpus N"),
        ("plan tabletop --gpus 8 memory.shard_group=3", "does not divide ranks=8"),
        ("train tabletop memory.shard_group=2", "does not divide ranks=1"),
        ("train tabletop train.micro_batch_chunks=0", "or auto"),
        ("train tabletop model.lora_alpha=16", "without model.lora_rank"),
        ("train tabletop model.base_path=.", "is for a LoRA checkpoint"),
        ("sft tabletop model.lora_rank=8", "sft.from_scratch=false"),
    ],
)
def test_bad_input(refusal, command, message):
    assert message in refusal(*command.split())


@given(st.lists(st.tuples(st.integers(0, 3), st.none() | st.binary(min_size=100, max_size=400))), st.integers(0, 1500))
def test_records_come_back_and_memory_keeps_to_its_budget(events, budget):
    store, kept = RecordStore(budget / GIB), []
    for episode, record in events:
        if record is None:
            store.forget(episode)
            kept = [entry for entry in kept if entry[0] != episode]
            continue
        handle = store.keep(episode, record)
        before = [len(held) for _, _, held in kept if not isinstance(held, Spilled)]
        if isinstance(handle, Spilled):
            assert sum(size + 20 for size in [*before, len(record)]) > budget  # a pickle adds some bytes
        else:
            assert sum(before) + len(record) <= budget
        kept.append((episode, record, handle))
    assert recall([handle for _, _, handle in kept]) == [record for _, record, _ in kept]
    store.clear()


def test_the_spill_file_has_no_name_and_its_failure_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store = RecordStore(0)
    handle = store.keep(0, "frame")
    assert os.fstat(handle.file.fileno()).st_nlink == 0 and not list(tmp_path.iterdir())
    store.clear()
    assert handle.file.closed
    tmp_path.rmdir()
    with pytest.raises(RunError, match="Set TMPDIR"):
        store.keep(0, "frame")
