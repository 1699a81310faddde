"""The short form of benchmarks/chaos.py, which makes the comparisons."""

import subprocess
import sys

from helpers import ROOT, need, run


def test_a_run_with_faults_ends_like_one_without():
    own_mounts = subprocess.run("unshare --map-root-user --mount true", shell=True, capture_output=True)
    need(own_mounts.returncode == 0, "this user cannot make a mount namespace, for the disk that fills up")
    faults = "kill_env,stall_env,kill_rank_in_save,kill_driver"
    shown = run(sys.executable, ROOT / "benchmarks" / "chaos.py", "--faults", faults).stdout
    assert shown.count("equal those of the run without faults") == 3
    for line in ("replaced the ranks", "hang while", "none of its descendants was left", "Resumed on one rank"):
        assert line in shown
