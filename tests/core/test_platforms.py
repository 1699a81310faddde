import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import SHIPPED, save_policy
from vla_rl import InputError, RobotPlatform, load_policy
from vla_rl.cli import main
from vla_rl.config import plugins
from vla_rl.config.recipe import load_config
from vla_rl.jobs import EVAL
from vla_rl.platforms import LIBERO, find_platform
from vla_rl.preflight.choosing import open_policy_for
from vla_rl.preflight.plan import Plan
from vla_rl.preflight.warnings import find_versions_and_warnings
from vla_rl.suite import open_suite

ARM = """action_size: 3
chunk_length: 6
proprio_size: 2
cameras: [front, side]
image_size: 32
action_low: [-2, 1e-1, 0]
action_high: [2, 3e-1, 1]
proprio_low: [0, 0]
proprio_high: [5, 5]
gripper_dims: [2]
gripper_open: 0.08
gripper_binary: True
"""
FRAME = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)


@pytest.fixture
def arm(tmp_path):
    (tmp_path / "arm.yaml").write_text(ARM)
    return tmp_path / "arm.yaml"


@pytest.mark.parametrize("name", plugins.names("platform"))
def test_a_saved_platform_reads_back(name, tmp_path):
    (tmp_path / "saved.yaml").write_text(find_platform(name).to_yaml())
    assert find_platform(str(tmp_path / "saved.yaml")) == find_platform(name)


def test_yaml_as_people_save_it_and_python_give_the_same_platform(arm, tmp_path, monkeypatch):
    clean = find_platform(str(arm))
    assert (clean.name, clean.action_low, clean.gripper_binary) == ("arm", [-2, 0.1, 0], True)
    arm.write_bytes(ARM.replace("\n", "  \r\n").encode("utf-8-sig"))
    (tmp_path / "arm.py").write_text(f"import vla_rl\nARM = vla_rl.RobotPlatform(**{clean.model_dump()})")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert find_platform("~/arm.yaml") == find_platform("~/arm.py:ARM") == clean
    arm.write_text("base: libero\nchunk_length: 16")
    assert find_platform(str(arm)) == LIBERO.model_copy(update={"name": "arm", "chunk_length": 16})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("chunk_length", "chunk_lenght", "Did you mean 'chunk_length'"),
        ("chunk_length: 6\n", "", "chunk_length: Field required"),
        ("[-2, 1e-1, 0]", "[-2, 0]", "need 3 numbers each"),
        ("[-2, 1e-1, 0]", "[3, 0, 0]", "above action_high"),
        ("gripper_dims: [2]", "gripper_dims: [3]", "count from 0"),
        ("image_size: 32", "image_steps: [crop]", "center_crop"),
        ("image_size: 32", "image_size: 100000", "image_size.*less than or equal to 4096"),
        ("chunk_length: 6", "chunk_length: 1025", "chunk_length.*less than or equal to 1024"),
        ("action_size: 3", "action_size: 1025", "action_size.*less than or equal to 1024"),
        ("proprio_size: 2", "proprio_size: 4097", "proprio_size.*less than or equal to 4096"),
        ("3\nchunk_length: 6", "200\nchunk_length: 200", "limit of 16,384 numbers"),
        ("front, side", "a, " * 33, "cameras.*at most 32 items"),
        ("image_size: 32", f"image_steps: [{'jpeg, ' * 33}]", "image_steps.*at most 32 items"),
        ("image_size: 32", "base: mine.py:ARM", "base must be one of"),
    ],
)
def test_bad_platform_files(arm, old, new, cause):
    arm.write_text(ARM.replace(old, new))
    with pytest.raises(InputError, match=f"(?s)arm.yaml.*{cause}"):
        find_platform(str(arm))


@given(st.floats(-0.5, 1.5), st.floats(-1, 1), st.floats(-1, 1))
def test_gripper_conventions(opening, opened, closed):
    action = np.array([0.3] * 6 + [opening])
    assert LIBERO.to_env(action).tolist() == [0.3] * 6 + [-np.sign(2 * opening - 1)]
    smooth = RobotPlatform(
        **LIBERO.model_dump() | {"gripper_binary": False, "gripper_open": opened, "gripper_closed": closed}
    )
    assert smooth.to_env(action)[6] == pytest.approx(opening * opened + (1 - opening) * closed)
    assert action[6] == opening


def test_a_checkpoint_is_adapted_to_a_new_robot_and_takes_it_along(arm, tmp_path):
    before, adapted = load_policy(SHIPPED), load_policy(SHIPPED, arm, num_images=2, adapt=True)
    chunk = adapted.predict([FRAME, FRAME], "pick up the red block", [1, 2])
    assert chunk.shape == (6, 3) and ((chunk[:, 1] > 0.1) & (chunk[:, 1] < 0.3)).all()
    assert set(adapted.to_env(chunk)[:, 2]) <= {0, 0.08}
    assert before.predict(FRAME, "pick up the red block", np.zeros(4)).shape == (4, 4)  # two platforms, one process
    for name, weight in adapted.module.state_dict().items():
        assert name.startswith("proprio_projector.") or weight.equal(before.module.state_dict()[name])

    (tmp_path / "saved").mkdir()
    save_policy(adapted, tmp_path / "saved")
    arm.unlink()
    assert np.array_equal(
        load_policy(tmp_path / "saved").predict([FRAME, FRAME], "pick up the red block", [1, 2]), chunk
    )


def test_a_new_chunk_length_keeps_the_statistics_and_must_be_asked_for(arm):
    arm.write_text("base: tabletop\nchunk_length: 2")
    with pytest.raises(InputError, match=r"chunk_length=4.*model\.adapt=true"):
        load_policy(SHIPPED, arm)
    assert load_policy(SHIPPED, arm, adapt=True).predict(FRAME, "pick", np.zeros(4)).shape == (2, 4)
    with pytest.raises(InputError, match="give the platform action_low and action_high"):
        arm.write_text("base: tabletop\naction_size: 5")
        load_policy(SHIPPED, arm, adapt=True)


def test_robot_platform_is_a_default_and_may_not_conflict_with_the_suite(tiny_checkpoint, monkeypatch, refusal):
    monkeypatch.setenv("ROBOT_PLATFORM", "BRIDGE")
    assert load_policy(tiny_checkpoint).predict(FRAME, "pick").shape == (5, 7)
    assert load_policy(tiny_checkpoint, "libero").platform.name == "libero"
    assert load_policy(SHIPPED).platform.name == "tabletop"
    assert "ROBOT_PLATFORM names 'bridge', which does not fit" in refusal("train", "tabletop")
    assert main(["train", "--dry-run", "tabletop", "model.platform=tabletop"]) == 0
    monkeypatch.setenv("ROBOT_PLATFORM", "ALOAH")
    assert "ROBOT_PLATFORM=ALOAH" in refusal("train", "tabletop")


def test_a_gripper_convention_other_than_the_suites_is_warned_of(arm):
    arm.write_text("base: tabletop\ngripper_dims: [3]")
    config = load_config("tabletop", [f"model.platform={arm}"])
    suite = open_suite(config.env)
    checkpoint = open_policy_for(config, suite)
    _, [warning] = find_versions_and_warnings(Plan(EVAL, config, checkpoint.platform, checkpoint, None, 0, []))
    assert warning == "The platform 'arm' has gripper_dims=[3], and the suite's own has []."
