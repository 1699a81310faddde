import ctypes.util
import importlib.util
import os

import pytest
from hypothesis import settings

from helpers import need, random_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


@pytest.fixture(scope="session")
def libero():
    need(importlib.util.find_spec("libero"), "the libero extra is not installed")
    need(os.environ.get("LIBERO_ASSETS"), "LIBERO_ASSETS is not set; tests/run.sh sets it")
    need(ctypes.util.find_library("EGL"), "libEGL is not installed")


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """For the libero platform. Tests must not change it."""
    return random_checkpoint(tmp_path_factory.mktemp("tiny"))
