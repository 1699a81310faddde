"""The peak memory of computing a data set's statistics and loading one epoch, at two sizes ten times apart.

    python benchmarks/sft_loader.py [EPISODES]

Each episode is 50 frames of noise, 128 pixels square, in LeRobot's format: 2.4 MB.
"""

import functools
import io
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from vla_rl.config.demos import DemoSettings
from vla_rl.config.schema import SftSettings
from vla_rl.demonstrations.formats import open_demonstrations
from vla_rl.demonstrations.lerobot_writer import write_lerobot
from vla_rl.demonstrations.loader import Loader
from vla_rl.demonstrations.order import WINDOW, Order
from vla_rl.demonstrations.recordings import Recording
from vla_rl.demonstrations.statistics import compute_statistics
from vla_rl.envs.tabletop.suite import PLATFORM

STEPS, BATCH = 50, 16


def write(folder: Path, episodes: int) -> None:
    rng, frames = np.random.default_rng(0), []
    for _ in range(STEPS):
        Image.fromarray(rng.integers(256, size=(128, 128, 3), dtype=np.uint8)).save(file := io.BytesIO(), "PNG")
        frames.append(file.getvalue())
    numbers = (rng.uniform(-1, 1, (2, STEPS, 4)).astype(np.float32) for _ in range(episodes))
    recordings = (Recording("noise", "make noise", *pair, {"wrist": frames}, True) for pair in numbers)
    write_lerobot(folder, recordings, PLATFORM, 20)


def peak_mib(folder: Path) -> float:
    open_data = functools.partial(open_demonstrations, DemoSettings(path=folder), PLATFORM)
    episodes = compute_statistics(open_data(), SftSettings(), PLATFORM).training
    loader, order = Loader(open_data, PLATFORM.preprocessor, PLATFORM.chunk_length, 1), Order(episodes, 0)
    for first in range(0, sum(starts for _, starts in episodes) // WINDOW, BATCH):
        loader.load([order[position] for position in range(first, first + BATCH)], augment=False)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def main(episodes: int) -> None:
    peaks = []
    for count in (episodes, 10 * episodes):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart,
        ):
            write(Path(folder), count)
            peaks.append(apart.submit(peak_mib, Path(folder)).result())
            size = sum(file.stat().st_size for file in Path(folder).rglob("*.parquet")) / 2**20
        print(f"{count} episodes, {size:.0f} MiB of files: a peak of {peaks[-1]:.0f} MiB")
    if peaks[1] - peaks[0] > size / 4:
        sys.exit("The loader's memory grows with the data.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 40)
