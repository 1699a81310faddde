"""The `env.*` keys of the ManiSkill suites."""

from typing import Annotated, Literal

from pydantic import Field

from vla_rl.config import roles
from vla_rl.config.schema import EnvSettings, Tasks
from vla_rl.config.validation import CommaList, UserPath

from .env import LARGEST_IMAGE, PANDA_CONTROL_MODE, SMALLEST_IMAGE, Proprio, Reward

# The Panda's control modes, and the numbers in one action of each.
ACTION_SIZES = {
    "pd_ee_delta_pose": 7,
    "pd_ee_delta_pos": 4,
    "pd_ee_target_delta_pose": 7,
    "pd_ee_target_delta_pos": 4,
    "pd_ee_pose": 7,
    "pd_joint_delta_pos": 8,
    "pd_joint_target_delta_pos": 8,
    "pd_joint_pos": 8,
    "pd_joint_vel": 8,
    "pd_joint_pos_vel": 15,
    "pd_joint_delta_pos_vel": 15,
}


class ManiSkillSettings(EnvSettings):
    task: roles.Env[Tasks | None] = None
    """ManiSkill: one or more task ids, such as StackCube-v1. Default: those of env.task_file, or all built in."""
    task_file: roles.EnvCode[UserPath | None] = None
    """ManiSkill: your own Python file that registers tasks. The env actors run it."""
    task_options: roles.Env[CommaList[Annotated[str, Field(pattern=r"^\w+=.")]]] = Field(default=[])
    """ManiSkill: arguments of the task's class, such as [obj_set=train,use_multiple_plates=false]."""
    reward: roles.RL[Reward] = "progress"
    """ManiSkill: progress (the change in the dense reward, and 1 for success), sparse, or dense (paid every action)."""
    success_at_end: roles.Env[bool] = False
    """ManiSkill: run every episode to the horizon, and score its last step. Default: the first success ends it."""
    assets: roles.Location[UserPath | None] = None
    """ManiSkill: the folder that holds its downloads in data/. Default: $MS_ASSET_DIR, or else ~/.maniskill."""


class PandaSettings(ManiSkillSettings):
    control_mode: roles.Env[Literal[*ACTION_SIZES]] = PANDA_CONTROL_MODE  # type: ignore[valid-type]
    """ManiSkill: the Panda's controller, such as pd_ee_delta_pose, pd_ee_delta_pos or pd_joint_delta_pos."""
    image_size: roles.Env[Annotated[int, Field(ge=SMALLEST_IMAGE, le=LARGEST_IMAGE)]] = 224
    """ManiSkill: height and width of the Panda tasks' frames, in pixels."""
    cameras: roles.Env[Annotated[CommaList[str], Field(min_length=1)] | None] = None
    """ManiSkill: the cameras of a task that is not built in. Default: base_camera, and hand_camera if it has one."""


class BridgeSettings(ManiSkillSettings):
    proprio: roles.Env[Proprio] = "hand"
    """Bridge: the robot's state: hand (7 numbers, as in the Bridge data), or joints (8, as RLinf's pi0 reads)."""
    train_starts: roles.TrainingScenes[Literal["fresh", "benchmark"]] = "fresh"
    """Bridge: training's initial states: fresh (the objects are moved a little), or benchmark (the 24 scored ones)."""
