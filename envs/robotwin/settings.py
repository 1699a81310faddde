"""RoboTwin's `env.*` keys."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from vla_rl.config import roles
from vla_rl.config.schema import EnvSettings
from vla_rl.config.validation import CommaList, UserPath

from .checkout import parse_embodiment
from .tasks import Horizons

Shader = Literal["rt", "default"]
ChunkMode = Literal["per_action", "spline"]
InstructionType = Literal["seen", "unseen"]


def _spelt_out(embodiment: list[str]) -> list[str]:
    return [str(part) for part in parse_embodiment(embodiment)]


class RoboTwinSettings(EnvSettings):
    task: roles.Env[str]
    """RoboTwin: the task, such as place_container_plate."""
    root: roles.Location[UserPath | None] = None
    """RoboTwin: your checkout. Default: $ROBOTWIN_ROOT."""
    task_config: roles.Env[str] = "demo_clean"
    """RoboTwin: a file in its task_config folder, such as demo_clean or demo_randomized."""
    embodiment: roles.Env[Annotated[CommaList[str], AfterValidator(_spelt_out)]] = Field(default=["aloha-agilex"])
    """RoboTwin: aloha-agilex, piper (two arms 0.6 m apart), or [left,right,metres]."""
    shader: roles.Env[Shader | None] = None
    """RoboTwin: rt (ray tracing, as published) or default (raster). Default: rt on GPUs, default on the CPU."""
    chunk_mode: roles.Env[ChunkMode] = "per_action"
    """RoboTwin: per_action stops at each action, as RoboTwin does; spline is one motion a chunk, as SimpleVLA-RL's."""
    horizons: roles.Env[Horizons] = "robotwin"
    """RoboTwin: whose horizon env.max_steps defaults to: robotwin or simplevla."""
    instruction_type: roles.Env[InstructionType] = "unseen"
    """RoboTwin: the pool of instructions for validation: seen or unseen."""
    train_instruction_type: roles.TrainingScenes[InstructionType] = "seen"
    """RoboTwin: the pool of instructions for the training scenes."""
    train_seeds: roles.TrainingScenes[UserPath | None] = None
    """RoboTwin: a JSON list of screened training seeds. Default: from 100000 on, unscreened."""
    eval_seeds: roles.Env[UserPath | None] = None
    """RoboTwin: a JSON list of screened validation seeds. Default: from 100100000 on, unscreened."""
    allow_seed_overlap: roles.Operation[bool] = False
    """RoboTwin: go on although a validation seed is also a training seed. Results then carry a warning."""
