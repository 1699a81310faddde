"""The base of every format's reader: the data as it is stored, and what is known about its conventions."""

import contextlib
import functools
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError

from vla_rl.demonstrations.base import Episode
from vla_rl.errors import InputError, unknown
from vla_rl.platforms import RobotPlatform
from vla_rl.utils import limits

T = TypeVar("T")
OPEN_FILES = 16
MOST_BYTES = 2048 * limits.MIB  # read at once: a record, an array or a row group
MOST_SIDE = 8192  # of a frame, in pixels
INSTRUCTION_KEY = re.compile(  # the last part of the usual names
    r"(natural_)?(language_)?instructions?(_\d)?|language(_raw)?|prompt|task(_description)?"
)
_OTHER_IMAGE = re.compile(rb"RIFF....WEBP|BM|GIF8|II\*\0|MM\0\*|....ftyp", re.DOTALL)


class LayoutError(ValueError):
    """A file is readable, but does not hold what its format requires."""


class Known(NamedTuple):
    """A convention's value, and the reason for it. The value is None if the data does not determine it."""

    value: Any
    why: str


class Source(ABC):
    """Its episodes have the rows and the camera names exactly as stored."""

    format: str
    name: str
    cameras: Sequence[str]
    known: Mapping[str, Known] = {}  # by the name of the `demos.*` key; "gripper" is (open, closed)
    where_instructions_are: str
    notes: Sequence[str] = ()  # other choices that the reader made
    was_jpeg = False
    failed = 0  # the number of failed episodes that were left out
    platform: RobotPlatform | None = None  # the usual platform for this data
    robot: str | None = None  # the simulator's robot that made it, such as aloha_agilex, if known
    converted_dims: Sequence[int] | None = None  # in our own recordings: the action dimensions where 1 means open

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> Episode: ...

    @abstractmethod
    def where(self, index: int) -> str:
        """The episode's location, for error messages."""


def keep_open(open_file: Callable[[Path], T]) -> Callable[[Path], T]:
    """Caches the most recently used files. An evicted file closes as its last reference is dropped."""

    @functools.lru_cache(OPEN_FILES)
    def opened(file: Path) -> T:
        limits.refuse_lfs_pointer(file)
        return open_file(file)

    return opened


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns the libraries' errors into InputError. A missing key or a wrong type means another layout, not damage."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or what} is missing. Copy the whole data set again.") from None
    except PermissionError as error:
        raise InputError(f"Cannot read {error.filename or what}: permission denied.") from None
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(". ")
        is_missing = isinstance(error, KeyError) and "Unable to" not in reason  # h5py's text for a broken object
        if is_missing or isinstance(error, LayoutError | TypeError | AttributeError | NotImplementedError):
            raise InputError(
                f"{what} does not have a supported layout: {'it has no ' * is_missing}{reason}. "
                "Write it as docs/sft.md describes."
            ) from None
        raise InputError(f"Cannot read {what}: {reason}. It may be damaged or truncated: copy it again.") from None


def read_lines(file: Path) -> Iterator[bytes]:
    """Those of a JSON Lines file that are not blank."""
    limits.refuse_lfs_pointer(file)
    with file.open("rb") as stream:
        while line := stream.readline(limits.JSON_BYTES):
            if line.strip():
                yield line


def check_bytes(what: object, size: int) -> None:
    if size > MOST_BYTES:
        raise limits.past(str(what), MOST_BYTES, "bytes", "Write the data again in smaller parts.")


def check_frame_size(what: object, height: int, width: int) -> None:
    if max(height, width) > MOST_SIDE:
        raise limits.past(f"A frame of {what}", MOST_SIDE, "pixels per side", "Is it the right file?")


def open_image(content: bytes, what: object) -> Image.Image:
    """Reads the header only."""
    try:
        image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG"))
    except UnidentifiedImageError:
        if _OTHER_IMAGE.match(content):
            raise LayoutError("its frames are neither PNG nor JPEG") from None
        raise ValueError("a frame is not a PNG or JPEG file") from None
    check_frame_size(what, *image.size)
    return image


def decode_image(content: bytes, what: object) -> np.ndarray:
    image = open_image(content, what)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def fill_path(folder: Path, template: str, **values: object) -> Path:
    """A path from the metadata. `str.format` would follow attributes. Symlinks are allowed, for the Hub's cache."""
    name = re.sub(r"\{(\w+)(?::(0\dd))?\}", lambda field: format(values[field[1]], field[2] or ""), template)
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise InputError(f"{folder} names the file {name!r}, which is outside it. Fix the path in its metadata.")
    return folder / name


def state_keys(chosen: Sequence[str] | None, present: Sequence[str], usual: Sequence[str]) -> list[str]:
    if chosen is None:
        return [key for key in usual if key in present][:1]
    for key in chosen:
        if key not in present:
            raise unknown("key in demos.state:", key, present)
    return list(chosen)


def in_natural_order(name: object) -> list[object]:
    """A sort key that puts episode2 before episode10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", str(name)))]
