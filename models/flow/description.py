"""flow.json: all that a checkpoint of ours needs to be built again, and to be exported in the layout it came in."""

from typing import Any, Literal

from pydantic import Field

from vla_rl.config.validation import Settings

from .architecture import Architecture
from .names import Naming

DESCRIPTION = "flow.json"
Layout = Literal["lerobot", "openpi", "new"]  # a new model was trained from random weights, and has no other layout


class Description(Settings):
    format_version: Literal[1] = 1
    layout: Layout
    architecture: Architecture
    naming: Naming = Naming()
    files: dict[str, dict[str, Any]] = Field(default={})  # the original's JSON files, by their path in its folder
