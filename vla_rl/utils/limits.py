"""Limits on what users supply, far above real use. docs/troubleshooting.md lists them."""

import stat
from pathlib import Path

from vla_rl.errors import InputError

KIB, MIB, GIB = 2**10, 2**20, 2**30

YAML_BYTES = 256 * KIB  # also with every alias expanded
JSON_BYTES = 32 * MIB
BDDL_BYTES = 256 * KIB
NESTING = 32  # levels of YAML, JSON or BDDL
DIGITS = 100  # of a whole number in JSON
BASE_RECIPES = 16
BDDL_FILES, BDDL_FOLDER_BYTES = 50_000, 256 * MIB
SEEDS = 1_000_000

# Of a platform.
ACTION_SIZE = CHUNK_LENGTH = 1024
CHUNK_NUMBERS = 16_384  # each is a token
PROPRIO_SIZE = IMAGE_SIZE = 4096
CAMERAS = IMAGE_STEPS = 32

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def past(what: str, most: int, unit: str, fix: str) -> InputError:
    """The error for anything over its limit."""
    return InputError(f"{what} is past the limit of {most:,} {unit}. {fix}")


def too_deep(file: Path) -> InputError:
    return past(str(file), NESTING, "levels of nesting", "Check its brackets and indentation.")


def read_limited(file: Path, most_bytes: int) -> bytes:
    """A regular file's bytes, unless they are too many or a Git LFS pointer. An `OSError` is left to the caller."""
    refuse_lfs_pointer(file)
    if file.stat().st_size <= most_bytes:
        with file.open("rb") as stream:
            content = stream.read(most_bytes + 1)  # a file in /proc, or one that is growing, understates its size
        if len(content) <= most_bytes:
            return content
    raise past(str(file), most_bytes, "bytes", "Is it the right file?")


def refuse_lfs_pointer(file: Path) -> None:
    """Also refuses what is not a regular file, since opening a pipe can wait for ever."""
    if not stat.S_ISREG(file.stat().st_mode):
        raise InputError(f"{file} is not a regular file, but a folder, pipe or device. Name a file on disk.")
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(
                f"{file} is a Git LFS pointer, and not the file itself. In its clone, run "
                "`git lfs install && git lfs pull`, or download it again without git."
            )
