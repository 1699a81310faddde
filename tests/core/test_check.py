"""`vla-rl list` and `vla-rl check`."""

import pytest

from helpers import PLUGINS, vla_rl
from vla_rl.cli import main

QUIRKY = f"{PLUGINS / 'suites.py'}:Quirky"


def test_list(capsys):
    assert main(["list"]) == 0
    shown = capsys.readouterr().out
    for name in (
        "libero_90",
        "robotwin2_lift_pot",
        "3 pick_yellow",
        "aloha_12: chunks of 12 x 14",
        "bridge",
        "openvla_oft",
    ):
        assert name in shown
    assert main(["list", QUIRKY]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 5


def test_a_correct_suite_passes():
    shown = vla_rl("check", "tabletop", "model.path=lab/elsewhere").stdout
    assert "pick_blue: step_chunk" in shown and "pick_blue: expert" in shown and "FAILED" not in shown


@pytest.mark.parametrize(
    ("quirk", "message"),
    [
        ("unseeded", "The same seed gave another initial state"),
        ("one_scene", "Two trials start alike"),
        ("noisy", "The same seed and actions gave another episode"),
        ("always_succeeds", "random actions count as a success"),
        ("float_images", "It must be uint8"),
        ("old_gym", "step must return (observation, reward, terminated, truncated, info)"),
        ("raises", "ZeroDivisionError: a bug in the simulator"),
        ("dies", "died of signal 9"),
    ],
)
def test_each_violation_is_named(quirk, message):
    done = vla_rl("check", QUIRKY, f"env.quirk={quirk}", "eval.tasks=2", code=1)
    assert message in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("action_size=5", "needs a Box of action_size=5"),
        ("proprio_size=3", "proprio_size is 3"),
        ("cameras=['top']", "reads 'top'"),
    ],
)
def test_a_platform_that_does_not_fit_its_env(tmp_path, change, message):
    (tmp_path / "mine.py").write_text(
        "from vla_rl.envs.tabletop.suite import PLATFORM, TabletopSuite\n"
        f"class Mine(TabletopSuite):\n    platform = PLATFORM.model_copy(update=dict({change}))"
    )
    assert message in vla_rl("check", "mine.py:Mine", "eval.tasks=0", cwd=tmp_path, code=1).stdout


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Mine = 3", "subclass of vla_rl.Suite"),
        ("class Mine(Suite): pass", "lacks the method make_env"),
        ("class Mine(Suite):\n    make_env = None", "needs `platform`"),
        ("class Mein(Suite): pass", "Did you mean 'Mein'"),
    ],
)
def test_a_file_that_is_no_suite(refusal, tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"from vla_rl import Suite\n{body}")
    assert message in refusal("check", f"{tmp_path}/mine.py:Mine")
