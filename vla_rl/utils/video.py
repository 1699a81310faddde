"""Episode videos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np


def write_video(frames: Sequence[np.ndarray], file: Path, fps: int) -> None:
    import imageio_ffmpeg

    file.parent.mkdir(parents=True, exist_ok=True)
    height, width, _ = frames[0].shape
    writer = imageio_ffmpeg.write_frames(str(file), (width, height), fps=fps, quality=7, macro_block_size=2)
    writer.send(None)
    for frame in [*frames, *[frames[-1]] * (fps // 2)]:  # holds the last frame for half a second
        writer.send(np.ascontiguousarray(frame))
    writer.close()
