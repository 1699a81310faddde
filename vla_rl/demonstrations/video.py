"""Reads the frames of a video file by timestamp."""

import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np

from vla_rl.demonstrations.source import LayoutError, check_frame_size

_SEEK_PAST = 8  # frames: over a shorter gap, decoding is cheaper than seeking


class Video:
    def __init__(self, file: Path) -> None:
        if file.suffix.lower() in (".avi", ".mkv", ".webm"):
            raise LayoutError("only MP4 videos are read")
        # The format is fixed, because FFmpeg would also accept a playlist, which can name other files and URLs.
        self._container = av.open(str(file), format="mp4")
        weakref.finalize(self, self._container.close)  # it has reference cycles, so it would stay open for long
        self._stream = self._container.streams.video[0]
        if self._stream.codec_context is None:
            raise LayoutError("PyAV cannot decode its codec (H.264 and AV1 are supported)")
        self._stream.thread_count = 1  # the loader has a process for each core that it may use
        check_frame_size(file, self._stream.height, self._stream.width)

    def frames(self, times: Sequence[float], fps: float) -> list[np.ndarray]:
        """The frame within half a frame interval of each time, in seconds."""
        found: dict[float, np.ndarray] = {}
        decoded: Iterator[av.VideoFrame] = iter(())
        reached, half = -np.inf, 0.5 / fps
        for time in sorted(set(times)):
            if time - reached > _SEEK_PAST / fps:
                decoded = self._decode_from(time, half)
            frame = next((frame for frame in decoded if frame.time > time - half), None)
            if frame is None or frame.time > time + half:
                raise LayoutError(f"it has no frame at {time:.3f} s, where the metadata's {fps:g} fps puts one")
            found[time], reached = frame.to_ndarray(format="rgb24"), time
        return [found[time] for time in times]

    def _decode_from(self, time: float, half: float) -> Iterator[av.VideoFrame]:
        """A seek goes by decoding order, and so can land after the frame that is shown at `time`."""
        assert self._stream.time_base
        for target in (time + half / 2, time - 1, 0):
            self._container.seek(int(max(target, 0) / self._stream.time_base), stream=self._stream)
            decoded = self._container.decode(self._stream)
            first = next(decoded, None)
            if first is not None and first.time <= time + half:
                yield first
                yield from decoded
                return
