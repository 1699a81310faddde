"""One offline HTML page about single episodes: videos, the model's images, and its numbers over time."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl.episode import EpisodeSpec, Outcome, Timeline
from vla_rl.reports.pages.charts import Chart, Line, Point
from vla_rl.reports.pages.writing import write_html
from vla_rl.reports.results import Episode
from vla_rl.reports.runs import is_number
from vla_rl.suite import Suite
from vla_rl.utils.text import counted

_SATURATED = 0.005  # of a dimension's range. The outermost of 255 bins has its centre within 0.002 of the limit
_SPLITS = {"validation": "trial", "train": "training scene", "held_out": "held-out scene"}
_OF_THE_POLICY = {"entropy": "Entropy, in nats", "value": "Value", "advantage": "Advantage"}


@dataclass
class Track:
    """One episode on the page."""

    label: str
    outcome: Outcome
    evaluated: Episode | None = None  # how a stored evaluation ended it
    reward: float | None = None  # of a training episode, as its advantage sees it

    @property
    def timeline(self) -> Timeline:
        assert self.outcome.timeline
        return self.outcome.timeline

    @property
    def result(self) -> str:
        outcome = self.outcome
        return _ending(outcome) if outcome.is_scored else f"not run: {outcome.skipped or outcome.fault}"

    @property
    def differs(self) -> bool:
        now, then = self.outcome, self.evaluated
        return bool(then and now.is_scored and (then.success != now.success or then.steps not in (None, now.steps)))

    @property
    def verdict(self) -> str:
        if not (self.evaluated and self.outcome.is_scored):
            return ""
        return f"Differs from the evaluation: {_ending(self.evaluated)}." if self.differs else "As evaluated."

    @cached_property
    def starts(self) -> list[int]:
        """The actions before each chunk, and at the end."""
        return np.cumsum([0, *(len(chunk.actions) for chunk in self.timeline.chunks)]).tolist()

    @property
    def frames(self) -> list[int]:
        """The actions before each frame of the video."""
        count = len(self.timeline.footage.proprio)
        return self.starts if count == len(self.starts) else list(range(count))

    @cached_property
    def actions(self) -> np.ndarray:
        return np.concatenate([chunk.actions for chunk in self.timeline.chunks])

    @cached_property
    def saturated(self) -> np.ndarray:
        """For each number of `actions`, whether it is at its limit or past it."""
        low, high = self.timeline.action_limits
        margin = _SATURATED * np.nan_to_num(high - low, posinf=0)
        return (self.actions <= low + margin) | (self.actions >= high - margin)

    def per_action(self, name: str) -> list[float]:
        """A field of the chunks that has one number, or one for each action. It is empty if they lack it."""
        rows = [(getattr(chunk, name), len(chunk.actions)) for chunk in self.timeline.chunks]
        return [float(number) for row, steps in rows if row is not None for number in np.resize(row, steps)]

    @property
    def advantage(self) -> float | None:
        """The mean over its actions."""
        return float(np.mean(numbers)) if (numbers := self.per_action("advantage")) else None


class Plot(NamedTuple):
    chart: Chart
    limits: list[float] = []  # noqa: RUF012
    marks: list[tuple[int, Point]] = []  # noqa: RUF012 (the saturated actions, with their tracks)


class Comparison(NamedTuple):
    """Episodes on one scene: those of several checkpoints, or a training group."""

    title: str
    tracks: Sequence[Track]
    grippers: Sequence[int]
    note: str

    @classmethod
    def of(cls, suite: Suite, tracks: Sequence[Track], note: str = "") -> "Comparison":
        spec = tracks[0].outcome.spec
        notes = [f"It starts after {counted(spec.replayed, 'action')} of a demonstration."] * bool(spec.replayed)
        notes += [f"It is cut off after {counted(spec.cutoff, 'action')}."] if spec.cutoff else []
        return cls(describe_scene(suite, spec), tracks, suite.grippers, " ".join([note, *notes]).strip())

    @property
    def played(self) -> dict[int, Track]:
        """By their places, which choose their colours."""
        return {place: track for place, track in enumerate(self.tracks) if track.outcome.timeline}

    @property
    def steps(self) -> int:
        return max(track.outcome.steps for track in self.tracks)

    def plots(self) -> dict[str, list[Plot]]:
        """By heading."""
        played, first = self.played, next(iter(self.played.values()))
        policy = [
            self._plot(title, {place: dict(enumerate(track.per_action(name))) for place, track in played.items()})
            for name, title in _OF_THE_POLICY.items()
        ]
        returns = {
            place: dict(zip(track.starts, np.cumsum([0, *(c.reward for c in track.timeline.chunks)]), strict=True))
            for place, track in played.items()
        }
        proprio = [
            self._plot(f"Proprio {dim}", {place: _proprio(track, dim) for place, track in played.items()})
            for dim in range(first.timeline.footage.proprio.shape[1])
        ]
        found = {
            "Actions": [self._actions(dim) for dim in range(first.actions.shape[1])],
            "Proprio": proprio,
            "Policy": [*policy, self._plot("Reward so far", returns)],
        }
        return {heading: drawn for heading, plots in found.items() if (drawn := [p for p in plots if p.chart.lines])}

    def _actions(self, dim: int) -> Plot:
        played = self.played
        title = f"Action {dim}" + " (gripper)" * (dim in self.grippers)
        chart = self._plot(title, {place: dict(enumerate(t.actions[:, dim])) for place, t in played.items()}).chart
        limits = {float(limit) for track in played.values() for limit in track.timeline.action_limits[:, dim]}
        marks = [
            (place, Point(int(step), float(track.actions[step, dim])))
            for place, track in played.items()
            for step in np.flatnonzero(track.saturated[:, dim])
        ]
        return Plot(chart, sorted(limit for limit in limits if chart.values[0] <= limit <= chart.values[-1]), marks)

    def _plot(self, title: str, by_track: dict[int, dict[int, float]]) -> Plot:
        lines = [
            Line(place, "", [Point(step, float(value)) for step, value in values.items() if is_number(float(value))])
            for place, values in by_track.items()
        ]
        return Plot(Chart(title, lines, end=self.steps))


def describe_scene(suite: Suite, spec: EpisodeSpec) -> str:
    shift = f", {' and '.join(spec.shift.kinds)} shift" if spec.shift and spec.shift.kinds else ""
    return f"task {spec.task} ({suite.tasks[spec.task]}), {_SPLITS[spec.split]} {spec.trial}{shift}"


def write_timelines(
    file: Path, title: str, about: str, comparisons: Sequence[Comparison], warnings: Sequence[str] = ()
) -> None:
    """The page's policy allows only its own script, which moves through time."""
    script = Path(__file__).with_suffix(".js").read_text("utf-8")
    file.parent.mkdir(parents=True, exist_ok=True)
    write_html(
        file,
        "replay",
        "timelines.html",
        title=title,
        about=about,
        comparisons=comparisons,
        warnings=warnings,
        script=script,
        script_sha256=_base64(hashlib.sha256(script.encode()).digest()),
        base64=_base64,
        readings=_readings,
    )


def _ending(episode: Outcome | Episode) -> str:
    after = "" if episode.steps is None else f" after {counted(episode.steps, 'action')}"
    return ("success" if episode.success else "failure") + after


def _proprio(track: Track, dim: int) -> dict[int, float]:
    return dict(zip(track.frames, track.timeline.footage.proprio[:, dim], strict=True))


def _readings(line: Line) -> str:
    return json.dumps([[point.step, float(f"{point.value:.3g}")] for point in line.points], separators=(",", ":"))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
