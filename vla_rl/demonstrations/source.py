"""What the reader of a format gives: the data as it is stored, and what is known of its conventions."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar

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
_SMALL_PNG = re.compile(  # 8-bit RGB, not interlaced, in one chunk
    rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR(?P<width>.{4})(?P<height>.{4})\x08\x02\0\0\0.{4}"
    rb"(?P<length>\0\0..)IDAT(?P<pixels>.*).{4}\0\0\0\0IEND.{4}",
    re.DOTALL,
)


class LayoutError(ValueError):
    """A file can be read, and does not hold what its format should."""


class Known(NamedTuple):
    """A convention, and how it is known. A value of None says that the data leaves it open."""

    value: Any
    why: str


class Source:
    """Its episodes have the stored rows, and the stored names of cameras."""

    format: str
    name: str
    cameras: Sequence[str]
    known: Mapping[str, Known] = {}  # by the name of the `demos.*` key; "gripper" is (open, closed)
    where_instructions_are: str
    notes: Sequence[str] = ()  # on what else it had to choose
    was_jpeg = False
    failed = 0  # episodes that were left out
    platform: RobotPlatform | None = None  # the one that such data is usually for
    robot: str | None = None  # which of a simulator's robots made it, such as aloha_agilex, if the data tells
    converted_dims: Sequence[int] | None = None  # in our own recordings: the actions where 1 already means open

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, index: int) -> Episode:
        raise NotImplementedError

    def where(self, index: int) -> str:
        """The episode, as an error names it."""
        raise NotImplementedError


class OpenFiles(Generic[T]):
    """Keeps the files that were used last open, and closes the others."""

    def __init__(self, open_file: Callable[[Path], T]) -> None:
        self._open_file = open_file
        self._files: dict[Path, Any] = {}

    def __call__(self, file: Path) -> T:
        opened = self._files.pop(file, None)
        if opened is None:
            if len(self._files) >= OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            limits.refuse_lfs_pointer(file)
            opened = self._open_file(file)
        self._files[file] = opened
        return opened


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Each library fails on a damaged file in many ways of its own. A missing key or a wrong type is no damage."""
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
        is_missing = isinstance(error, KeyError) and "Unable to" not in reason  # h5py's words for a broken object
        if is_missing or isinstance(error, LayoutError | TypeError | AttributeError | NotImplementedError):
            raise InputError(
                f"{what} does not have the layout that is read: {'it has no ' * is_missing}{reason}. "
                "Write it as docs/sft.md describes."
            ) from None
        raise InputError(f"Cannot read {what}: {reason}. It may be damaged or cut short: copy it again.") from None


def check_bytes(what: object, size: int) -> None:
    if size > MOST_BYTES:
        raise limits.past(str(what), MOST_BYTES, "bytes", "Write the data again in smaller parts.")


def check_frame_size(what: object, height: int, width: int) -> None:
    if max(height, width) > MOST_SIDE:
        raise limits.past(f"A frame of {what}", MOST_SIDE, "pixels a side", "Is it the right file?")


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
    if small := _SMALL_PNG.fullmatch(content):  # Pillow takes longer to open such a file than to decode it
        width, height = (int.from_bytes(small[side], "big") for side in ("width", "height"))
        if int.from_bytes(small["length"], "big") == len(small["pixels"]):
            check_frame_size(what, height, width)
            return np.asarray(Image.frombytes("RGB", (width, height), small["pixels"], "zip", "RGB"))
    image = open_image(content, what)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def fill_path(folder: Path, template: str, **values: object) -> Path:
    """A file that the data names. `str.format` would follow attributes. Links stay allowed, for the Hub's cache."""
    name = re.sub(r"\{(\w+)(?::(0\dd))?\}", lambda field: format(values[field[1]], field[2] or ""), template)
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise InputError(f"{folder} names the file {name!r}, which is outside it. Mend the path in its metadata.")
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
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", str(name)))]
