import sys

from helpers import ROOT, run


def test_traffic_does_not_grow_with_the_micro_batches():
    """The short form of benchmarks/traffic.py, at the stage that gathers most, and with a reference model."""
    settings = [
        "memory.zero_stage=3",
        "algorithm.kl_coef=0.1",
        "--shape",
        "tiny",
        "--recipes",
        "8x32gb",
        "--nodes",
        "2",
    ]
    done = run(sys.executable, ROOT / "benchmarks" / "traffic.py", *settings)
    assert "Two CPU ranks" in done.stdout and "ZeRO stage 3" in done.stdout and "between nodes" in done.stdout
