"""Measures the section "Speed" of docs/benchmarks.md: python -m benchmarks.speed [PART ...]"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.speed.rows import measure, table

PARTS = ("libero_rollout", "libero_simulator", "update", "flow", "robotwin", "tabletop", "scaling")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", metavar="PART", nargs="*", default=PARTS, help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    for part in arguments.parts:
        # One process per part: Mesa, SAPIEN and Triton conflict when they are loaded together.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(measure, part, arguments.repeats).result()
        print(table(found), file=sys.stderr, flush=True)  # all parts together take many minutes
        rows += found
    print(table(rows))


if __name__ == "__main__":
    main()
