"""A suite's scripted expert, standing where a job expects a checkpoint."""

import os
from pathlib import Path
from typing import NoReturn

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.model import ModelSettings
from vla_rl.platforms import RobotPlatform


class ScriptedExpert(Checkpoint):
    def __init__(self, settings: ModelSettings, platform: RobotPlatform) -> None:
        # Whatever learns from its recordings may read any camera.
        cameras = min(settings.num_images or len(platform.cameras), len(platform.cameras))
        super().__init__(Path(os.devnull), ModelSettings(platform=settings.platform, num_images=cameras), platform)

    def weight_files(self) -> list[str]:
        return []

    def fetch_weights(self) -> None:
        pass

    def load(self, random_weights: bool = False) -> NoReturn:
        raise TypeError("A scripted expert acts inside the env actors.")

    def describe(self) -> str:
        return f"Model: none. The suite's scripted expert plays, on the platform {self.platform.name}"
