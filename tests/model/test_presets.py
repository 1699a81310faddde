"""No setting that changes a score is guessed: it comes from the user, the record, the files or a preset."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml

from helpers import SHIPPED, add_record, published_checkpoint, random_checkpoint
from vla_rl import InputError, load_policy
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.cli import main
from vla_rl.config.model import ModelSettings
from vla_rl.config.recipe import load_config
from vla_rl.models.openvla_oft.presets import PRESETS
from vla_rl.models.openvla_oft.settings import OpenVLASettings
from vla_rl.platforms import ALOHA, LIBERO, SIMPLER_BRIDGE
from vla_rl.protocols.naming import protocol_of

STATED = {"kind": "openvla_oft", "attention": "causal", "stop_token": False, "num_images": 2}
TRAINING_STEPS = ["jpeg", "lanczos", "center_crop"]


def opened(path, robot=None, **settings):
    return open_checkpoint(ModelSettings(path=str(path), **settings), robot)


def decoding(checkpoint):
    return {key: getattr(checkpoint.settings, key) for key in STATED}


@pytest.fixture
def folder(tiny_foreign, tmp_path):
    return shutil.copytree(tiny_foreign, tmp_path / "foreign")


@pytest.fixture(scope="module")
def aloha(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("aloha"), 14, 14, "lift_pot_1k", record=False)


@pytest.fixture
def cached(tiny_foreign, tmp_path, monkeypatch):
    """Puts the tiny checkpoint into the Hub's cache under an id, and returns its folder there."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def put(hub_id):
        model, commit = tmp_path / "hub" / f"models--{hub_id.replace('/', '--')}", "c" * 40
        (model / "refs").mkdir(parents=True)
        (model / "refs" / "main").write_text(commit)
        return shutil.copytree(tiny_foreign, model / "snapshots" / commit)

    return put


@pytest.mark.parametrize("left_out", STATED)
def test_each_of_the_four_settings_is_asked_for_and_together_they_are_enough(tiny_foreign, left_out):
    with pytest.raises(InputError, match=rf"does not record its {left_out}\. [^\n]*\n.*\n  model\.{left_out}=\w+\n"):
        opened(tiny_foreign, LIBERO, **STATED | {left_out: None})
    for robot in (LIBERO, None):
        checkpoint = opened(tiny_foreign, robot, **STATED)
        assert (decoding(checkpoint), checkpoint.platform, checkpoint.protocol) == (STATED, LIBERO, None)


def test_a_part_in_the_shards_shows_the_kind_and_no_more(tmp_path):
    bare = shutil.copytree(SHIPPED, tmp_path / "bare", ignore=shutil.ignore_patterns("vla_rl.json", "platform.yaml"))
    with pytest.raises(InputError, match=r"does not record its attention, stop_token, num_images\."):
        opened(bare)
    assert opened(bare, attention="bidirectional", stop_token=True, num_images=1).platform == opened(SHIPPED).platform


def test_an_official_two_camera_checkpoint_never_runs_or_is_exported_with_one(tmp_path, refusal):
    official = published_checkpoint(tmp_path / "official", "libero_l1", record=False)
    for command in (["export", official, "out"], ["serve", official, "--port", "0"]):
        said = refusal(*command)
        assert "\n  model.attention=bidirectional model.num_images=2\n" in said
        assert re.findall(r"model\.preset=(\w+)", said) == ["oft"]
    assert "use model.preset=oft" in refusal("export", official, "out", "model.preset=simplevla")
    assert main(["export", str(official), "out", "model.preset=oft"]) == 0
    exported = opened("out")
    assert (exported.settings.num_images, exported.settings.head, exported.protocol) == (2, "l1", "openvla")


def test_the_line_in_the_error_is_all_that_a_job_or_python_needs(libero, tiny_foreign, refusal, capsys):
    job = ["eval", "--dry-run", "libero_spatial", f"model.path={tiny_foreign}"]
    assert main([*job, *refusal(*job).splitlines()[2].split()]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["model"]["attention"] == "bidirectional"
    with pytest.raises(InputError) as error:
        load_policy(tiny_foreign)
    line = '  kind="openvla_oft", attention="bidirectional", stop_token=True, num_images=1\n'
    assert line in str(error.value) and 'preset="rlinf"' in str(error.value) and "model." not in str(error.value)


@pytest.mark.parametrize(
    ("hub_id", "settings", "protocol", "steps"),
    [
        ("Haozhan72/Openvla-oft-SFT-libero10-traj1", ("openvla_oft", "bidirectional", True, 1), "simplevla", None),
        ("RLinf/RLinf-OpenVLAOFT-LIBERO-130", ("openvla_oft", "bidirectional", False, 1), "rlinf", []),
        ("moojink/openvla-7b-oft-finetuned-libero-10", ("openvla_oft", "bidirectional", True, 2), "openvla", None),
        ("openvla/openvla-7b-finetuned-libero-goal", ("openvla", "causal", False, 1), "openvla", None),
    ],
)
def test_a_known_hub_id_chooses_its_preset_and_passes_it_on(cached, tmp_path, hub_id, settings, protocol, steps):
    snapshot = cached(hub_id)
    saved = shutil.copytree(snapshot, tmp_path / "saved")
    opened(hub_id).write_record(saved)
    for path in (hub_id, snapshot, saved):
        checkpoint = opened(path, LIBERO, platform="libero")
        assert (tuple(decoding(checkpoint).values()), checkpoint.protocol) == (settings, protocol)
        assert checkpoint.platform.image_steps == (TRAINING_STEPS if steps is None else steps)
    assert protocol_of(ModelSettings(path=hub_id)) == protocol
    with pytest.raises(InputError, match="does not record"):
        opened(shutil.copytree(snapshot, tmp_path / hub_id))  # a folder's name proves nothing
    assert opened(hub_id, preset="none", **STATED).platform == LIBERO


@pytest.mark.parametrize("suite", ["libero_spatial", "libero_object", "libero_goal", "libero_10"])
def test_a_recipes_own_checkpoint_has_the_protocol_of_its_published_score(libero, suite, capsys):
    assert protocol_of(load_config(suite, []).model) == "simplevla"
    assert main(["eval", "--dry-run", suite]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["env"]["max_steps"] == 512


def test_naming_a_built_in_platform_keeps_the_image_transforms_of_the_training(folder):
    opened(folder, SIMPLER_BRIDGE, preset="rlinf").write_record(folder)
    assert opened(folder, platform="simpler_bridge").platform.image_steps == []


def test_a_hub_id_is_found_beside_a_folder_of_its_owners_name(cached, tmp_path, monkeypatch):
    snapshot = cached("openvla/openvla-7b")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "openvla").mkdir()
    assert opened("openvla/openvla-7b").folder == snapshot


def test_the_chunk_length_on_aloha_is_asked_for_and_presets_differ_by_robot(aloha):
    with pytest.raises(InputError, match=r"(?s)\n  model\.platform=aloha\n.*aloha_12 \(chunks of 12\)"):
        opened(aloha, ALOHA, **STATED)
    with pytest.raises(InputError, match='\n  platform="aloha"\n') as error:
        load_policy(aloha, **STATED)
    assert "adapt" not in str(error.value)
    assert opened(aloha, ALOHA, platform="aloha_8", **STATED).platform.chunk_length == 8
    assert opened(aloha, ALOHA, preset="none", **STATED).platform == ALOHA
    assert opened(aloha, ALOHA, kind="openvla").platform.chunk_length == 1
    for robot in (ALOHA, None):
        theirs, official = opened(aloha, robot, preset="rlinf"), opened(aloha, robot, preset="oft")
        assert (theirs.platform, theirs.settings.stop_token, theirs.settings.num_images) == (ALOHA, True, 1)
        assert (official.settings.num_images, official.platform.image_steps) == (3, ["bicubic_256", *TRAINING_STEPS])


def test_only_liberos_statistics_get_liberos_gripper(folder):
    [statistics] = json.loads((folder / "dataset_statistics.json").read_text()).values()
    (folder / "dataset_statistics.json").write_text(json.dumps(dict.fromkeys(("bridge_orig", "my_arm"), statistics)))
    with pytest.raises(InputError, match=r"unnorm_key is not set.*bridge_orig, my_arm"):
        opened(folder, preset="openvla")
    bridge = opened(folder, preset="openvla", unnorm_key="bridge_orig").platform
    assert (bridge.to_env(np.ones(7)).tolist(), bridge.image_steps) == ([1] * 7, ["jpeg", "lanczos"])
    with pytest.raises(InputError, match="does not record its platform"):
        opened(folder, unnorm_key="my_arm", **STATED)


def test_a_users_platform_file_beats_the_presets_image_steps(folder, tmp_path):
    (tmp_path / "mine.yaml").write_text("base: libero\nimage_steps: [jpeg]")
    assert opened(folder, preset="rlinf", platform=str(tmp_path / "mine.yaml")).platform.image_steps == ["jpeg"]


def test_a_preset_that_contradicts_the_record_is_refused_and_a_key_settles_it(tiny_checkpoint):
    with pytest.raises(InputError, match=r"records stop_token=true.*add model\.stop_token=false"):
        opened(tiny_checkpoint, preset="rlinf")
    assert opened(tiny_checkpoint, preset="rlinf", stop_token=False).protocol == "rlinf"


def test_the_records_of_earlier_releases_open_whole(folder):
    first = {"format_version": 1, "kind": "openvla_oft", "attention": "causal", "num_images": 2, "use_proprio": False}
    (folder / "vla_rl.json").write_text(json.dumps(first))
    assert decoding(opened(folder)) == STATED | {"stop_token": True} and opened(folder).settings.head == "tokens"
    add_record(folder, "libero", trained_with={"env.train_starts": "fresh"})
    checkpoint = opened(folder)
    assert (checkpoint.protocol, checkpoint.trained_with()) == (None, {"env.train_starts": "fresh"})


def test_weights_that_are_discarded_or_changed_in_kind_need_no_more_settings(tiny_foreign):
    usual = {"kind": "openvla_oft", "attention": "bidirectional", "stop_token": True, "num_images": 1}
    assert decoding(open_checkpoint(ModelSettings(path=str(tiny_foreign)), LIBERO, from_scratch=True)) == usual
    assert decoding(opened(tiny_foreign, preset="openvla", kind="openvla_oft", adapt=True)) == usual
    with pytest.raises(InputError, match="does not record its attention, stop_token"):
        opened(tiny_foreign, preset="openvla", kind="openvla_oft")


def test_a_protocol_is_not_passed_on_to_another_robot(tmp_path):
    trained = shutil.copytree(SHIPPED, tmp_path / "trained")
    (tmp_path / "arm.yaml").write_text("base: tabletop\nname: arm")
    add_record(trained, preset="simplevla")
    (trained / "platform.yaml").write_text("base: libero")
    assert opened(trained, platform=str(tmp_path / "arm.yaml"), adapt=True).protocol is None


def test_the_key_accepts_every_preset():
    assert all(OpenVLASettings(preset=name).preset == name for name in PRESETS)


def test_the_four_settings_are_enough_under_any_hub_id(cached, tmp_path):
    official = published_checkpoint(tmp_path / "official", "libero_l1", record=False)
    for hub_id in ("Haozhan72/Openvla-oft-libero10", "RLinf/RLinf-OpenVLAOFT-LIBERO-90"):
        shutil.copytree(official, cached(hub_id), dirs_exist_ok=True)
        assert opened(hub_id, LIBERO, **STATED).settings.head == "l1"
    cached("openvla/openvla-7b")
    assert decoding(opened("openvla/openvla-7b", LIBERO, **STATED)) == STATED


def test_on_a_new_robot_the_example_line_is_that_of_the_checkpoints_family(cached, tmp_path):
    cached(hub_id := "RLinf/RLinf-OpenVLAOFT-GRPO-LIBERO-long")
    (tmp_path / "arm.yaml").write_text("base: tabletop\nname: arm")
    with pytest.raises(InputError, match=r"\n  model\.stop_token=false "):
        opened(hub_id, platform=str(tmp_path / "arm.yaml"), adapt=True)
