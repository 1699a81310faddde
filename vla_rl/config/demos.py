"""The `demos.*` keys."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, model_validator

from vla_rl.config import roles
from vla_rl.config.validation import CommaList, Settings, expand_home


def _absolute(path: Path) -> Path:
    """A file keeps its name, which tells its format and task. In the Hub's cache it is a link to a hash."""
    path = expand_home(path)
    return path.parent.resolve() / path.name if path.suffix in (".hdf5", ".h5") else path.resolve()


class DemoSettings(Settings):
    path: roles.Location[Annotated[Path, AfterValidator(_absolute)] | None] = None
    """Demonstrations for `vla-rl sft`: a file or a folder. Default: record the suite's scripted expert."""
    split: roles.Demos[str] = "train"
    """The part of an RLDS data set to read."""
    cameras: roles.Demos[CommaList[str] | None] = Field(default=None, min_length=1)
    """The data's cameras, in the order of the platform's. Default: matched by name."""
    state: roles.Demos[CommaList[str] | None] = None
    """RLDS and LeRobot: the keys that are joined to make the robot's state, or [] for none. Default: the usual key."""
    turn_images: roles.Demos[bool | None] = None
    """Turn frames by 180 degrees. Default: as the format needs."""
    mirror_images: roles.Demos[bool] = False
    """Also swap left and right, as frames need that were only flipped top to bottom from LIBERO's."""
    swap_colors: roles.Demos[bool | None] = None
    """Swap red and blue. Default: as the format needs."""
    gripper_open: roles.Demos[float | None] = None
    """With gripper_closed, the data's action for an open gripper. Default: the format's, or measured."""
    gripper_closed: roles.Demos[float | None] = None
    """See gripper_open."""
    action_offset: roles.Demos[int | None] = Field(default=None, ge=0, le=1)
    """1 if the action that follows an observation is in the next row, 0 if in the same. Default: by format."""
    drop_noops: roles.Demos[bool | None] = None
    """Leave out steps whose action is no movement, and no change of the gripper. Default: only for LIBERO's data."""
    keep_failed: roles.Demos[bool] = False
    """Also read the episodes that the data marks as failed."""
    instruction: roles.Demos[str | None] = Field(default=None, pattern=r"\S")
    """The instruction of the episodes that have none. Default: they are left out."""
    keep_unlabelled: roles.Demos[bool] = False
    """Learn from the episodes that have no instruction too, with an empty prompt."""
    name_is_instruction: roles.Demos[bool] = False
    """LIBERO's HDF5: take every instruction from its file's name, and not only those of the stock tasks."""

    @model_validator(mode="after")
    def _gripper_has_two_ends(self) -> "DemoSettings":
        ends = (self.gripper_open, self.gripper_closed)
        if ends != (None, None) and (None in ends or ends[0] == ends[1]):
            raise ValueError("Give both demos.gripper_open and demos.gripper_closed, as two different numbers.")
        return self
