import ctypes.util
import importlib.util
import os
import shutil
import socket
import tarfile
from pathlib import Path

# Before numpy loads. The golden episodes were recorded with these kernels, and the AVX-512 ones round differently.
os.environ.setdefault("OPENBLAS_CORETYPE", "Haswell")

import pytest
from hypothesis import settings

from helpers import SHARED, fingerprint, need, random_checkpoint
from vla_rl.cli import main
from vla_rl.driver import supervisor

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing, and the other worker has the other core
os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # as in a rank. A job in this process would set it too late
os.environ.pop("ROBOT_PLATFORM", None)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that CI has no time for")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long") and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="too long for CI; run it with --long"))


@pytest.fixture(scope="session")
def libero():
    need(importlib.util.find_spec("libero"), "the libero extra is not installed")
    need(os.environ.get("LIBERO_ASSETS"), "LIBERO_ASSETS is not set; tests/run.sh sets it")
    need(ctypes.util.find_library("EGL"), "libEGL is not installed")


@pytest.fixture(scope="session")
def libero_forks(libero):
    """The folders of LIBERO-Pro's and LIBERO-Plus's task files."""
    variables = "LIBERO_PRO_ROOT", "LIBERO_PLUS_ROOT"
    need(all(map(os.environ.get, variables)), f"{' and '.join(variables)} are not set; tests/run.sh sets them")
    return tuple(Path(os.environ[variable]) for variable in variables)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """For the libero platform. Tests must not change it."""
    return random_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_foreign(tiny_checkpoint, tmp_path_factory):
    """The same without vla_rl.json, as other code saves a checkpoint."""
    folder = tmp_path_factory.mktemp("foreign") / "checkpoint"
    return shutil.copytree(tiny_checkpoint, folder, ignore=shutil.ignore_patterns("vla_rl.json"))


@pytest.fixture(scope="session")
def robotwin(tmp_path_factory):
    """RoboTwin's real robots, with placeholder objects and textures, as ROBOTWIN_ROOT."""
    from vla_rl.envs.vulkan import check_vulkan

    archive = SHARED / "robotwin" / "assets" / "robotwin_assets.tar.xz"
    need(archive.is_file(), "the reference data in ../shared is absent")
    need(importlib.util.find_spec("robotwin"), "RoboTwin's code is not installed; tests/run.sh installs it")
    try:
        check_vulkan()
    except ValueError as error:
        need(False, str(error))
    root = tmp_path_factory.mktemp("robotwin root")
    with tarfile.open(archive) as assets:
        assets.extractall(root, filter="data")
    os.environ["ROBOTWIN_ROOT"] = str(root)
    return root


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Runs a command that must refuse its input and change no file. Returns the error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervisor, "private_ray", lambda *_: pytest.fail("Ray was started"))

    def refuse(*arguments):
        before = fingerprint(tmp_path)
        assert main([str(argument) for argument in arguments]) == 2
        assert fingerprint(tmp_path) == before
        return capsys.readouterr().err

    return refuse
