import re

from helpers import ROOT, python


def test_every_folder_is_a_listed_package():
    """One that is missing works in a checkout, and not in a wheel."""
    folders = {
        ".".join(file.parent.relative_to(ROOT).parts).removeprefix("vla_rl").strip(".")
        for top in ("vla_rl", "envs", "models")
        for file in (ROOT / top).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    listed = re.search(r"^packages = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    assert {name.removeprefix("vla_rl").strip(".") for name in re.findall(r'"(.+)"', listed)} == folders


def test_the_driver_and_the_env_actors_import_nothing_heavy():
    python("""
import sys
import vla_rl.cli, vla_rl.config.reference, vla_rl.env_actor.actor, vla_rl.models.openvla_oft.checkpoint
vla_rl.config.reference.help_text()
assert not {"torch", "tensorflow", "transformers", "ray", "mujoco", "matplotlib"} & set(sys.modules)
import vla_rl.driver.ranks
assert "torch" not in sys.modules
""")
