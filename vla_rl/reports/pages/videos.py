"""Chooses the videos that fit into a page."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vla_rl.errors import InputError
from vla_rl.reports.runs import Run
from vla_rl.runs.videos import find_videos, in_turns
from vla_rl.utils.limits import read_limited

MOST_VIDEOS = 48  # browsers limit the number of video players on a page


@dataclass
class Video:
    run: Run
    file: Path
    step: int
    task: int
    name: str
    trial: int
    success: bool
    content: str = ""  # in base64, if it was chosen


def gather_videos(runs: Sequence[Run], most_bytes: int) -> list[Video]:
    """All of the runs' videos. Those that fit into `most_bytes` of the page come with their content."""
    videos = [video for run in runs for video in _find(run)]
    # Runs, steps and outcomes take turns, the latest step first; and within each of them, the tasks do.
    queues: dict[tuple[Run, int, bool], dict[int, list[Video]]] = defaultdict(lambda: defaultdict(list))
    for video in videos:
        queues[video.run, video.step, video.success][video.task].append(video)
    chosen = 0
    for video in in_turns(in_turns(by_task.values()) for by_task in queues.values()):
        if chosen == MOST_VIDEOS:
            break
        try:
            content = read_limited(video.file, most_bytes // 4 * 3)
        except (InputError, OSError):
            continue
        if content[4:8] == b"ftyp":  # pages are shared, so only real MP4 files are embedded
            video.content = base64.b64encode(content).decode()
            most_bytes, chosen = most_bytes - len(video.content), chosen + 1
    return videos


def _find(run: Run) -> list[Video]:
    names = run.latest.task_names if run.latest else {}
    found = find_videos(run.folder.glob("videos/step_*/*.mp4") if run.folder else ())
    return [Video(run, v.file, v.step, v.task, v.title(names.get(v.task)), v.trial, v.success) for v in found]
