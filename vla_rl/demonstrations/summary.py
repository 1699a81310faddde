"""The output of `vla-rl data`: a text summary, and a contact sheet (a grid of sample frames)."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vla_rl.demonstrations.base import Episode, LeftOut
from vla_rl.demonstrations.conventions import Converted
from vla_rl.utils import console

_LISTED_TASKS = 12
_SHEET_ROWS, _SHEET_STEPS = 8, 6  # a row is one camera of one episode
_TILE, _GAP, _LINE = 192, 6, 22  # pixels
_INK, _FAINT = "#1b1f24", "#5c6670"


class Summary:
    """Reads the actions, states and last frames of every episode, so it finds any that would stop training."""

    def __init__(self, data: Converted) -> None:
        self._data = data
        self._lengths: dict[int, int] = {}  # of the episodes that have steps
        self._tasks: dict[str, list[int]] = {}
        self._sizes: dict[str, tuple[int, ...]] = {}
        self._ranges: dict[str, np.ndarray] = {}
        self._open_steps, self._open_starts = 0, 0
        self._left_out = LeftOut(data)
        with console.progress("Reading", len(data), "episode", brief=True) as bar:
            for index in range(len(data)):
                if not self._left_out.count(episode := data[index]):
                    self._add(index, episode)
                bar.update()
        self._left_out.check_some_are_kept()

    def _add(self, index: int, episode: Episode) -> None:
        for camera in self._data.cameras:
            self._sizes.setdefault(camera, episode.frames(camera, [len(episode.actions) - 1])[0].shape)
        self._lengths[index] = len(episode.actions)
        self._tasks.setdefault(episode.task, []).append(index)
        for part, values in (("action", episode.actions), ("state", episode.proprio)):
            if values is not None:
                rows = np.vstack([values, self._ranges.get(part, values)])
                self._ranges[part] = np.stack([rows.min(axis=0), rows.max(axis=0)])
        opened = episode.actions[:, self._data.gripper_dims] > 0.5
        self._open_steps += int(opened.sum())
        self._open_starts += bool(opened[0].all())

    def lines(self) -> Iterator[str]:
        data, lengths = self._data, list(self._lengths.values())
        empty = len(data) - len(lengths)
        facts = {
            "Name": _plain(data.name),
            "Format": data.source.format,
            "Platform": data.platform.name if data.platform else "none: --platform checks the data against one",
            "Episodes": f"{len(lengths):,}" + (f", and {empty:,} that are left out" if empty else ""),
            "Frames": f"{sum(lengths):,}, from {min(lengths):,} to {max(lengths):,} per episode",
            "Cameras": ", ".join(f"{_plain(name)} ({size[1]} x {size[0]})" for name, size in self._sizes.items()),
        }
        if data.gripper_dims and data.gripper_is_known:
            share = self._open_steps / sum(lengths) / len(data.gripper_dims)
            starts = self._open_starts / len(lengths)
            facts["Gripper"] = f"open in {share:.0%} of steps, and at the start of {starts:.0%} of episodes"
            if starts < 0.5:
                facts["Gripper"] += ". Most robots start open: are open and closed the right way round?"
        yield from (f"{name:<10}{fact}" for name, fact in facts.items())

        yield f"\nTasks ({len(self._tasks):,}), with their episodes"
        for task, indices in sorted(self._tasks.items(), key=lambda item: -len(item[1]))[:_LISTED_TASKS]:
            instruction = data[indices[0]].instructions[0]
            yield f"{len(indices):>8,}  {_plain(task)}" + f': "{_plain(instruction)}"' * (instruction != task)
        if len(self._tasks) > _LISTED_TASKS:
            yield f"{'':>8}  and {len(self._tasks) - _LISTED_TASKS:,} more"

        yield f"\n{'Ranges':<12}{'min':>10}{'max':>10}"
        for part, bounds in self._ranges.items():
            for dim, (low, high) in enumerate(bounds.T):
                remark = "  gripper" if part == "action" and dim in data.gripper_dims else ""
                yield f"  {f'{part} {dim}':<10}{low:>10.4g}{high:>10.4g}{remark}{'  constant' * bool(low == high)}"

        yield "\nConventions"
        yield from (f"  {_plain(note)}" for note in [*data.notes, *self._left_out.notes()])

    def sheet(self) -> Image.Image:
        """Episodes of several tasks from start to end, as training would see them before the image transforms."""
        data = self._data
        cameras = data.cameras[:_SHEET_ROWS]
        indices = _spread([episodes[0] for episodes in self._tasks.values()], _SHEET_ROWS // len(cameras))
        others = [index for index in self._lengths if index not in indices]
        indices = sorted(indices + _spread(others, _SHEET_ROWS // len(cameras) - len(indices)))
        block = _LINE + len(cameras) * (_TILE + _LINE) + 2 * _GAP
        top = 2 * _LINE + 2 * _GAP
        sheet = Image.new("RGB", (_SHEET_STEPS * (_TILE + _GAP) + _GAP, top + len(indices) * block), "white")
        pen, large, small = ImageDraw.Draw(sheet), ImageFont.load_default(16), ImageFont.load_default(12)
        pen.text((_GAP, _GAP), f"{_plain(data.name)} ({data.source.format})", _INK, large)
        hint = "Frames should be upright and true in colour, and the gripper's action should match the images."
        hint += " Unknown conventions are shown as stored." if data.questions else ""
        pen.text((_GAP, _GAP + _LINE), hint, _FAINT, small)
        for row, index in enumerate(indices):
            episode, y = data[index], top + row * block
            pen.text((_GAP, y), f"{index}: {_plain(episode.instructions[0])}", _INK, large)
            steps = _spread(range(len(episode.actions)), _SHEET_STEPS)
            for line, camera in enumerate(cameras):
                for column, (step, frame) in enumerate(zip(steps, episode.frames(camera, steps), strict=True)):
                    x, below = _GAP + column * (_TILE + _GAP), y + (line + 1) * (_TILE + _LINE)
                    tile = _tile(frame)
                    sheet.paste(tile, (x, below - tile.height))
                    caption = f"step {step}{self._gripper(episode.actions[step])}" if line == 0 else ""
                    pen.text((x, below + 2), ", ".join(filter(None, [camera * (column == 0), caption])), _FAINT, small)
        return sheet

    def _gripper(self, action: np.ndarray) -> str:
        values = action[self._data.gripper_dims]
        if self._data.gripper_is_known:
            return "".join(", open" if value > 0.5 else ", close" for value in values)
        return "".join(f", gripper {value:.2g}" for value in values)


def _tile(frame: np.ndarray) -> Image.Image:
    image = Image.fromarray(frame)
    scale = _TILE / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BICUBIC)


def _spread(items: Sequence[int], count: int) -> list[int]:
    return [items[place] for place in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def _plain(text: str) -> str:
    """One line, without terminal control characters."""
    shown = "".join(letter if letter.isprintable() else " " for letter in text[:300])
    return shown + "..." * (len(text) > 300) or "(no instruction)"
