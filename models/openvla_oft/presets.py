"""Presets: the settings of each published family of checkpoints, which none of their files record."""

import re
from dataclasses import dataclass, field
from typing import Any

from vla_rl.config.model import ModelSettings
from vla_rl.platforms import ALOHA, BRIDGE, LIBERO, RobotPlatform
from vla_rl.storage.location import hub_id_of

from .settings import OpenVLASettings

ROBOTS = {platform.name: platform for platform in (LIBERO, ALOHA, BRIDGE)}


@dataclass(frozen=True)
class Preset:
    title: str
    protocol: str  # of its published scores
    hub_ids: str  # a regular expression
    settings: dict[str, Any]  # on every robot
    by_robot: dict[str, dict[str, Any]] = field(default_factory=dict)
    image_steps: dict[str, list[str]] = field(default_factory=dict)  # by robot, where the platform has others

    def settings_on(self, platform: RobotPlatform | None) -> dict[str, Any]:
        return self.settings | self.by_robot.get(robot_of(platform) or "", {})


_OFT = {"kind": "openvla_oft", "attention": "bidirectional"}
PRESETS = {
    "simplevla": Preset(
        "SimpleVLA-RL, as in Haozhan72/*",
        "simplevla",
        r"Haozhan72/.*(openvla-oft|libero).*",
        _OFT | {"head": "tokens", "stop_token": True, "num_images": 1},
    ),
    "rlinf": Preset(
        "RLinf's OpenVLA-OFT, as in RLinf/RLinf-OpenVLAOFT-*",
        "rlinf",
        r"RLinf/RLinf-OpenVLAOFT-.*(libero|robotwin|maniskill).*",
        _OFT | {"head": "tokens"},
        # RLinf has two implementations. It runs its own on LIBERO and ManiSkill, and the official one on RoboTwin.
        by_robot={
            "libero": {"stop_token": False, "num_images": 1},
            "bridge": {"stop_token": False, "num_images": 1},
            "aloha": {"stop_token": True, "num_images": 1},
        },
        image_steps={"libero": [], "bridge": []},
    ),
    "oft": Preset(
        "the official OpenVLA-OFT, as in moojink/openvla-7b-oft-*",
        "openvla",
        r"moojink/openvla-7b-oft-.*",
        _OFT | {"stop_token": True},
        by_robot={"libero": {"num_images": 2}, "aloha": {"num_images": 3}},
        image_steps={"aloha": ["bicubic_256", "jpeg", "lanczos", "center_crop"]},
    ),
    "openvla": Preset(
        "autoregressive OpenVLA, as in openvla/openvla-7b*",
        "openvla",
        r"openvla/openvla-7b(-finetuned-.*)?",
        {"kind": "openvla", "attention": "causal", "head": "tokens", "stop_token": False, "num_images": 1},
        image_steps={"bridge": ["jpeg", "lanczos"]},
    ),
}


def preset_of_path(path: str | None) -> str | None:
    """For a known Hub id, or its folder in the Hub's cache. The name of any other folder proves nothing."""
    hub_id = hub_id_of(path)
    return next((name for name, preset in PRESETS.items() if re.fullmatch(preset.hub_ids, hub_id, re.I)), None)


def has_adapter_on_top(settings: OpenVLASettings, path: str) -> bool:
    """RLinf applies the lora_adapter/ of its *-Lora repositories to the weights beside it."""
    return settings.preset != "none" and bool(re.fullmatch(r"RLinf/RLinf-OpenVLAOFT-.*-Lora", hub_id_of(path), re.I))


def family_of(settings: ModelSettings, recorded: str | None = None) -> str | None:
    """The preset that the user names, else the one in the checkpoint's record, else that of its Hub id."""
    named = getattr(settings, "preset", None)  # the settings are untyped while the checkpoint is not here
    return next((name for name in (named, recorded, preset_of_path(settings.path)) if name in PRESETS), None)


def robot_of(platform: RobotPlatform | None) -> str | None:
    """Which of `ROBOTS` a platform is for, whatever its chunk length and image steps."""
    return next((name for name, robot in ROBOTS.items() if platform and not platform.misfit(robot)), None)
