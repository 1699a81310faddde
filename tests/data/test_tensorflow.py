import importlib.util
import sys
from pathlib import Path

from helpers import ROOT, SHARED, need, run


def test_rlds_and_preprocessing_beside_real_tensorflow():
    """In a process of its own: TensorFlow must not share one with the simulators and torch."""
    need(importlib.util.find_spec("tensorflow"), "the tensorflow extra is not installed")
    need((SHARED / "data").is_dir(), "the reference data in ../shared is absent")
    checks = Path(__file__).with_name("in_tensorflow.py")
    options = ("-q", "--noconftest", "-p", "no:cacheprovider")
    run(sys.executable, "-m", "pytest", *options, checks, cwd=ROOT, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1})
