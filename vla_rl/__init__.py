"""Reinforcement learning in simulation for vision-language-action policies.

Importing this package registers the Gymnasium envs, and loads neither torch nor a simulator.
"""

from __future__ import annotations

import os
import pkgutil
import sys
from typing import TYPE_CHECKING

import gymnasium

from vla_rl.config.model import ModelSettings
from vla_rl.config.schema import EnvSettings
from vla_rl.config.validation import validate
from vla_rl.errors import InputError, UnplayableScene
from vla_rl.platforms import RobotPlatform
from vla_rl.suite import Scene, Suite

if TYPE_CHECKING:
    from vla_rl.policy import Policy

# In a checkout, this folder hides an installed copy, and lacks its `envs` and `models`.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.1.0"
__all__ = ["EnvSettings", "InputError", "RobotPlatform", "Scene", "Suite", "UnplayableScene", "load_policy"]

gymnasium.register("vla_rl/Libero-v0", entry_point="vla_rl.envs.libero.env:LiberoEnv")
gymnasium.register("vla_rl/RoboTwin-v0", entry_point="vla_rl.envs.robotwin.env:RoboTwinEnv")
gymnasium.register("vla_rl/Tabletop-v0", entry_point="vla_rl.envs.tabletop.env:TabletopEnv")


def load_policy(
    path: str | os.PathLike[str],
    platform: str | os.PathLike[str] | None = None,
    unnorm_key: str | None = None,
    num_images: int | None = None,
    kind: str | None = None,
    attention: str | None = None,
    *,
    preset: str | None = None,
    use_proprio: bool | None = None,
    head: str | None = None,
    stop_token: bool | None = None,
    adapt: bool = False,
    fallback_path: str | os.PathLike[str] | None = None,
    base_path: str | os.PathLike[str] | None = None,
    device: str = "cpu",
    precision: str = "float32",
) -> Policy:
    """Loads a checkpoint folder, a run folder or a Hub id, ready for `predict`.

    An argument left out comes from the checkpoint's record, from its files, or from `preset`, which a known Hub id
    chooses itself. If one that changes the actions is still unknown, the error says what to add.
    """
    from vla_rl.checkpoints.opening import open_checkpoint
    from vla_rl.checkpoints.resolving import MissingSettings

    given = {
        "path": os.fspath(path),
        "preset": preset,
        "platform": platform and os.fspath(platform),
        "unnorm_key": unnorm_key,
        "num_images": num_images,
        "kind": kind,
        "attention": attention,
        "use_proprio": use_proprio,
        "head": head,
        "stop_token": stop_token,
        "adapt": adapt,
        "fallback_path": fallback_path,
        "base_path": base_path and os.fspath(base_path),
    }
    try:
        checkpoint = open_checkpoint(validate(ModelSettings, given))
    except MissingSettings as error:
        raise error.in_python() from None
    print(checkpoint.describe(), file=sys.stderr)
    policy = checkpoint.load_for_acting()
    policy.place(device, precision)
    return policy
