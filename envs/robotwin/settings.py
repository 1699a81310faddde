"""RoboTwin's `env.*` keys."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from vla_rl.config import roles
from vla_rl.config.schema import EnvSettings
from vla_rl.config.validation import CommaList, UserPath

from .embodiment import parse_embodiment
from .tasks import Horizons

Shader = Literal["rt", "default"]
ChunkMode = Literal["per_action", "spline"]
InstructionType = Literal["seen", "unseen"]
Textures = Literal["seen", "unseen"]


def _spelt_out(embodiment: list[str]) -> list[str]:
    return [str(part) for part in parse_embodiment(embodiment)]


class RoboTwinSettings(EnvSettings):
    task: roles.Env[str]
    """RoboTwin: the task, such as place_container_plate."""
    root: roles.Location[UserPath | None] = None
    """RoboTwin: your checkout. Default: $ROBOTWIN_ROOT."""
    task_config: roles.Env[str] = "demo_clean"
    """RoboTwin: a task config in your checkout, such as demo_clean or demo_randomized. Default: as eval.protocol."""
    embodiment: roles.Env[Annotated[CommaList[str], AfterValidator(_spelt_out)] | None] = None
    """RoboTwin: aloha-agilex, piper or [left,right,metres]. Default: the checkpoint's, else the task config's."""
    shader: roles.Env[Shader | None] = None
    """RoboTwin: rt (ray tracing, as published) or default (raster). Default: rt on GPUs, default on the CPU."""
    chunk_mode: roles.Env[ChunkMode] = "per_action"
    """RoboTwin: per_action stops at each action, as RoboTwin does; spline is one motion a chunk, as SimpleVLA-RL's."""
    horizons: roles.Operation[Horizons | None] = None
    """RoboTwin: whose horizon env.max_steps defaults to: robotwin or simplevla. Default: as eval.protocol."""
    instruction_type: roles.Env[InstructionType | None] = None
    """RoboTwin: the instructions of scored scenes, seen or unseen. Default: the task config's, else the protocol's."""
    train_instruction_type: roles.TrainingScenes[InstructionType] = "seen"
    """RoboTwin: the pool of instructions for the training scenes."""
    train_textures: roles.TrainingScenes[Textures] = "seen"
    """RoboTwin: the backgrounds of randomised training scenes. Scored scenes have the unseen ones."""
    train_seeds: roles.Location[UserPath | None] = None
    """RoboTwin: a JSON list of screened training seeds. Default: from 100000 on."""
    eval_seeds: roles.Location[UserPath | None] = None
    """RoboTwin: a JSON list of screened seeds to score. Default: from 100100000 on."""
    screen_seeds: roles.TrainingScenes[bool | None] = None
    """RoboTwin: without a list, keep only seeds that its expert solves. Default: true where cuRobo is installed."""
    allow_seed_overlap: roles.Operation[bool] = False
    """RoboTwin: go on although a validation seed is also a training seed. Results then carry a warning."""
