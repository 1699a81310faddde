"""What a policy and a simulator must agree on about a robot. A platform is plain data, and is passed as a value."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import yaml
from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from vla_rl.config import plugins
from vla_rl.config.files import read_keys
from vla_rl.config.validation import CommaList, Settings, expand_home, validate
from vla_rl.errors import InputError
from vla_rl.preprocessing import Preprocessor
from vla_rl.utils import limits

FORMAT_VERSION = 1


class Observation(NamedTuple):
    """One input to a policy."""

    images: np.ndarray  # uint8 [cameras, height, width, 3], after the checkpoint's preprocessing
    proprio: np.ndarray | None  # in the simulator's units
    instruction: str
    unnorm_key: str | None = None  # its suite's statistics, in a job whose suites have different ones


class RobotPlatform(Settings):
    name: str
    """Shown in messages and results."""
    action_size: Annotated[PositiveInt, Field(le=limits.ACTION_SIZE)]
    """Numbers in one action."""
    chunk_length: Annotated[PositiveInt, Field(le=limits.CHUNK_LENGTH)]
    """Actions that one call of the policy returns."""
    proprio_size: Annotated[NonNegativeInt, Field(le=limits.PROPRIO_SIZE)] = 0
    """Numbers in the robot's state."""
    cameras: Annotated[CommaList[str], Field(min_length=1, max_length=limits.CAMERAS)]
    """Keys of an observation's images. A policy with n images reads the first n."""
    image_size: Annotated[int, Field(ge=2, le=limits.IMAGE_SIZE)] = 224
    """Side of the square image that the model reads, in pixels."""
    image_steps: CommaList[Literal["bicubic_256", "jpeg", "lanczos", "center_crop"]] = Field(
        default=[], max_length=limits.IMAGE_STEPS
    )
    """Image transforms in order, from: bicubic_256, jpeg, lanczos, center_crop. A bicubic resize follows them."""
    bounds: Literal["quantiles", "min_max", "mean_std"] = "quantiles"
    """Normalisation: quantiles (q01, q99) or min_max map a range to -1 and 1; mean_std standardises, unclipped."""
    action_low: CommaList[float] | None = None
    """With action_high, the range of each action dimension. model.adapt takes it in place of statistics."""
    action_high: CommaList[float] | None = None
    """See action_low."""
    proprio_low: CommaList[float] | None = None
    """With proprio_high, the same for the robot's state."""
    proprio_high: CommaList[float] | None = None
    """See proprio_low."""
    gripper_dims: CommaList[NonNegativeInt] = Field(default=[])
    """Action dimensions, from 0, where the policy says 1 for open and 0 for closed. Others reach the env unchanged."""
    gripper_open: float = 1.0
    """The simulator's action for an open gripper."""
    gripper_closed: float = 0.0
    """The simulator's action for a closed gripper."""
    gripper_binary: bool = False
    """Send only those two values, whichever is nearer, and nothing in between."""
    gripper_raw: bool = False
    """The policy gives the simulator's own gripper action, which is sent unchanged. Flow policies set this."""

    @model_validator(mode="after")
    def _sizes_agree(self) -> "RobotPlatform":
        if self.action_size * self.chunk_length > limits.CHUNK_NUMBERS:
            raise limits.past("action_size times chunk_length", limits.CHUNK_NUMBERS, "numbers", "Shorten the chunk.")
        for part, size in (("action", self.action_size), ("proprio", self.proprio_size)):
            low, high = getattr(self, f"{part}_low"), getattr(self, f"{part}_high")
            if (low, high) == (None, None):
                continue
            if low is None or high is None or not len(low) == len(high) == size:
                raise ValueError(f"{part}_low and {part}_high need {size} numbers each, one for each dimension.")
            if any(a > b for a, b in zip(low, high, strict=True)):
                raise ValueError(f"{part}_low is above {part}_high. Swap them.")
        if any(dim >= self.action_size for dim in self.gripper_dims):
            raise ValueError(f"gripper_dims count from 0, so they must be below action_size={self.action_size}.")
        return self

    @model_serializer(mode="wrap")
    def _as_earlier_releases(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """gripper_raw is written only if it is set, so that results stay comparable with stored ones."""
        return {key: value for key, value in dump(self).items() if key != "gripper_raw" or value}

    @property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.image_size, tuple(self.image_steps))

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Turns a policy's unnormalised actions into the simulator's."""
        actions = np.array(actions, np.float64)
        if self.gripper_dims and not self.gripper_raw:
            opening = actions[..., self.gripper_dims]
            if self.gripper_binary:
                opening = (np.sign(2 * opening - 1) + 1) / 2
            actions[..., self.gripper_dims] = self.gripper_closed + opening * (self.gripper_open - self.gripper_closed)
        return actions

    @property
    def of_data(self) -> "RobotPlatform":
        """With the convention of data sets, whatever the policy's is: 1 for an open gripper and 0 for a closed one."""
        return self.model_copy(update={"gripper_raw": False, "gripper_binary": False})

    def convert(self, actions: np.ndarray, source: "RobotPlatform") -> np.ndarray:
        """Actions in the gripper convention of `source`, in this platform's."""
        keys = ("gripper_dims", "gripper_open", "gripper_closed", "gripper_raw")
        if all(getattr(self, key) == getattr(source, key) for key in keys):
            return actions
        converted, dims = source.to_env(actions), [] if self.gripper_raw else self.gripper_dims
        converted[..., dims] = (converted[..., dims] - self.gripper_closed) / (self.gripper_open - self.gripper_closed)
        return converted.astype(np.result_type(actions, np.float32))

    def misfit(self, robot: "RobotPlatform") -> str | None:
        """Why this platform cannot drive a suite whose own platform is `robot`. Chunks and images may differ."""
        for key in ("action_size", "proprio_size"):
            if getattr(self, key) != getattr(robot, key):
                return f"its {key} is {getattr(self, key)}, and the suite's is {getattr(robot, key)}"
        if not set(self.cameras) <= set(robot.cameras):
            return f"its cameras are {self.cameras}, and the suite's are {robot.cameras}"
        return None

    def to_yaml(self) -> str:
        tree = {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}
        return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, default_flow_style=None)


def find_platform(name: str) -> RobotPlatform:
    """By registered name, YAML file or `file.py:name`."""
    if plugins.is_yaml(name):
        return read_platform(expand_home(name))
    platform = plugins.load("platform", name)
    if not isinstance(platform, RobotPlatform):
        raise InputError(f"{name} is a {type(platform).__name__}. A platform must be a vla_rl.RobotPlatform(...).")
    return platform


def read_platform(file: Path) -> RobotPlatform:
    """`base` may name a registered platform, and never a file: a checkpoint's YAML must not lead to code."""
    values = read_keys(file, FORMAT_VERSION)
    base = values.pop("base", None)
    try:
        if base is not None and base not in plugins.names("platform"):
            raise InputError(f"base must be one of: {', '.join(plugins.names('platform'))}.")
        inherited = find_platform(base).model_dump() if base else {}
        return validate(RobotPlatform, inherited | {"name": file.stem} | values, "docs/new-robot.md")
    except InputError as error:
        raise InputError(f"In the platform {file}: {error}") from None


def default_platform() -> RobotPlatform | None:
    """The one that `ROBOT_PLATFORM` names, in capitals as OpenVLA-OFT has it, or as `model.platform` would."""
    name = os.environ.get("ROBOT_PLATFORM", "").strip()
    try:
        return find_platform(name.lower() if name.lower() in plugins.names("platform") else name) if name else None
    except InputError as error:
        raise InputError(f"ROBOT_PLATFORM={name}: {error}") from None


def libero_instruction(task_name: str) -> str:
    """Policies were trained on the file's name. The text inside the file differs in 29 tasks."""
    return re.sub(r"^[A-Z_]+SCENE\d+_", "", task_name).replace("_", " ")


LIBERO = RobotPlatform(
    name="libero",
    action_size=7,
    chunk_length=8,
    proprio_size=8,
    cameras=["agentview", "robot0_eye_in_hand"],
    image_steps=["jpeg", "lanczos", "center_crop"],
    gripper_dims=[6],
    gripper_open=-1,
    gripper_closed=1,
    gripper_binary=True,
)
ALOHA = RobotPlatform(
    name="aloha",
    action_size=14,
    chunk_length=25,
    proprio_size=14,
    cameras=["head_camera", "left_camera", "right_camera"],
    image_steps=["center_crop"],  # as SimpleVLA-RL, which published this platform's token-head checkpoints
    bounds="min_max",
)
ALOHA_12, ALOHA_8, ALOHA_6 = (ALOHA.model_copy(update={"name": f"aloha_{n}", "chunk_length": n}) for n in (12, 8, 6))
BRIDGE = RobotPlatform(
    name="bridge",
    action_size=7,
    chunk_length=5,
    proprio_size=7,
    cameras=["image_0"],
    image_steps=["jpeg", "lanczos", "center_crop"],
)
# The env makes the gripper binary, so that a checkpoint that was saved with the platform `bridge` acts the same.
SIMPLER_BRIDGE = BRIDGE.model_copy(update={"name": "simpler_bridge", "chunk_length": 8, "gripper_dims": [6]})
BUILT_IN = (LIBERO, ALOHA, ALOHA_12, ALOHA_8, ALOHA_6, BRIDGE, SIMPLER_BRIDGE)
