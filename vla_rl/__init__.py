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

    An argument left out comes from the checkpoint if vla-rl saved it. Otherwise it is `platform="libero"` (or
    ROBOT_PLATFORM), `num_images=1`, `kind="openvla_oft"`, `attention="bidirectional"`, `stop_token=True`, the
    head that the files hold, and the only `unnorm_key` present.
    """
    from vla_rl.checkpoint import open_checkpoint

    given = {
        "path": os.fspath(path),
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
    checkpoint = open_checkpoint(validate(ModelSettings, given))
    print(checkpoint.describe(), file=sys.stderr)
    checkpoint.fetch_weights()
    policy = checkpoint.load()
    policy.place(device, precision)
    return policy
