"""Runs in_sapien.py in its own process: the CPU's Vulkan driver does not load into one that has loaded EGL."""

import sys
from pathlib import Path

import pytest

from helpers import ROOT, run


@pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_robotwins_real_code_on_real_sapien(robotwin, marks):
    options = ("-q", "--noconftest", "-p", "no:cacheprovider", "-m", marks)
    env = {"ROBOTWIN_ROOT": robotwin, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    run(sys.executable, "-m", "pytest", *options, Path(__file__).with_name("in_sapien.py"), cwd=ROOT, env=env)
