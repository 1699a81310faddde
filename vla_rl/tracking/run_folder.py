"""The files of a run. docs/outputs.md describes them."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vla_rl.config.files import write_whole
from vla_rl.config.recipe import to_yaml
from vla_rl.config.schema import Config
from vla_rl.errors import MachineError
from vla_rl.tracking.plotting import draw_learning_curve

METRICS_VERSION = 1
_CONFIG, _METRICS, _RESULTS = "config.yaml", "metrics.jsonl", "results.json"
_PRODUCTS = (_METRICS, _RESULTS, "checkpoints", "videos")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def choose(cls, config: Config) -> "RunFolder":
        """Checks the folder, and writes nothing yet."""
        name = f"{config.env.suite.rpartition(':')[2]}-{time.strftime('%Y%m%d-%H%M%S')}"
        folder = cls(config.output_dir or Path("runs", name).resolve())
        if found := folder._present(_CONFIG, *_PRODUCTS):
            raise folder._taken(found)
        nearest = next(path for path in (folder.path, *folder.path.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise MachineError(
                f"Cannot write to output_dir={folder.path}: {nearest} is no folder open to you. Choose another."
            )
        if folder._present("config.json"):
            raise MachineError(
                f"output_dir={folder.path} looks like a checkpoint, which is never written to. Choose another."
            )
        return folder

    @contextlib.contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / _CONFIG).open("x", encoding="utf-8") as file:
                file.write(to_yaml(config))
        except OSError as error:
            if self._present(_CONFIG):
                raise self._taken([_CONFIG]) from None
            raise MachineError(f"Cannot write to output_dir={self.path}: {error.strerror}. Choose another.") from None
        try:
            yield
        finally:
            if not self._present(*_PRODUCTS):  # a job that never got going may be tried again in the same folder
                (self.path / _CONFIG).unlink()

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step:06d}"

    def videos(self, step: int) -> Path:
        return self.path / "videos" / f"step_{step:06d}"

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        with (self.path / _METRICS).open("a") as file:
            file.write(json.dumps({**metrics, "format_version": METRICS_VERSION}) + "\n")

    def write_results(self, results: dict[str, Any]) -> None:
        write_whole(self.path / _RESULTS, json.dumps(results, indent=1) + "\n")

    def draw_curve(self, title: str) -> None:
        if self._present(_METRICS):
            metrics = [json.loads(line) for line in (self.path / _METRICS).read_text().splitlines()]
            draw_learning_curve(metrics, title, self.path / "learning_curve.png")

    def _present(self, *names: str) -> list[str]:
        return [name for name in names if (self.path / name).exists()]

    def _taken(self, found: list[str]) -> MachineError:
        return MachineError(
            f"output_dir={self.path} already holds another run ({', '.join(found)}). Choose a new output_dir, or move "
            "that one away."
        )
