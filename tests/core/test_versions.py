"""The declared versions, and our uses of Ray's private parts. No test here starts Ray."""

import mmap
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from helpers import ROOT, python
from vla_rl.runtime import cluster

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = {requirement.name: requirement for requirement in map(Requirement, PROJECT["dependencies"])}

START = """
import sys, ray
from vla_rl.runtime.cluster import private_ray
ray.init = lambda **_: print("Ray was started")
{change}
with private_ray(1, 0):
    pass
"""


def test_every_dependency_has_a_floor():
    """`tests/run.sh --oldest` would install the newest release of one that has none."""
    assert [name for name, own in REQUIREMENTS.items() if not any(s.operator == ">=" for s in own.specifier)] == []


def test_pip_allows_the_releases_of_ray_that_a_job_accepts():
    releases = [f"{major}.{minor}" for major in (2, 3) for minor in range(200)]
    assert tuple(REQUIREMENTS["ray"].specifier.filter(releases)) == cluster.RAY_RELEASES


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("ray.__version__ = '2.600.0'", "Ray 2.600.0 is installed, but vla-rl works only with"),
        ("import ray._private.node; del ray._private.node.Node.start_api_server", "start_api_server"),
    ],
    ids=["another release", "a renamed function"],
)
def test_a_ray_that_does_not_match_our_patches_is_never_started(change, message):
    done = python(START.format(change=change), code=1)
    assert message in done.stderr and not done.stdout


def test_ray_knows_each_setting_that_we_give_it():
    """It silently ignores one that it has renamed."""
    import ray

    from vla_rl.runtime.ray_worker import WORKER_ENVIRONMENT

    package = Path(ray.__file__).parent
    sources = "".join(file.read_text() for part in ("_private", "_common") for file in (package / part).rglob("*.py"))
    variables = cluster.COMMON_ENVIRONMENT | cluster.PRIVATE_ENVIRONMENT | WORKER_ENVIRONMENT
    # The C++ part has the names without their prefix.
    names = [name.removeprefix("RAY_") for name in variables if name.startswith("RAY_")]
    with (
        (package / "core/src/ray/raylet/raylet").open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as raylet,
    ):
        assert [name for name in names if name not in sources and raylet.find(name.encode()) < 0] == []


@pytest.mark.parametrize("marker", ["config.json", "vla_rl.json", "model.safetensors", "my_plugin.py"])
def test_ray_is_started_outside_a_checkpoint_but_inside_a_project(tmp_path, monkeypatch, marker):
    for name in (marker, "weights.safetensors"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    with cluster._outside_any_checkpoint():
        assert Path.cwd() == (tmp_path if marker.endswith(".py") else Path("/"))
    assert Path.cwd() == tmp_path
