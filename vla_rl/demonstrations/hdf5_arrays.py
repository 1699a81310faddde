"""Reads numbers, frames and text from an HDF5 file. Links to other files are never followed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vla_rl.demonstrations.source import LayoutError, Source, check_bytes, check_frame_size, decode_image, reading
from vla_rl.errors import InputError


class FilePerEpisode(Source):
    frames_path: str  # within a file, with {} for the camera

    def __init__(self, files: Sequence[Path], opened: Callable[[Path], Any]) -> None:
        self._files, self._open, self._decode = files, opened, decode_image

    def __len__(self) -> int:
        return len(self._files)

    def where(self, index: int) -> str:
        return str(self._files[index])

    def _frames(self, file: Path, length: int, camera: str, steps: Sequence[int]) -> list[np.ndarray]:
        with reading(file):
            array = array_at(self._open(file), self.frames_path.format(camera))
            return read_frames(array, steps, length, file, self._decode)


def find(node: Any, path: str) -> Any:
    """The group or array at `path`, or None."""
    for name in path.split("/"):
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None:
            return None
        inner = node[name] if isinstance(link, h5py.HardLink) else None
        if inner is None or (isinstance(inner, h5py.Dataset) and (inner.is_virtual or inner.external)):
            raise InputError(
                f"In {node.file.filename}, {name} is a link or is stored in another file, and those are not followed. "
                "Write the data into the file itself."
            )
        node = inner
    return node


def has(node: Any, path: str) -> bool:
    return find(node, path) is not None


def members(node: Any, path: str) -> list[str]:
    group = find(node, path)
    return list(group) if isinstance(group, h5py.Group) else []


def array_at(node: Any, path: str) -> Any:
    array = find(node, path)
    if not isinstance(array, h5py.Dataset):
        raise LayoutError(f"it has no array {node.name.rstrip('/')}/{path}")
    filters = array.id.get_create_plist()
    for code, *_ in map(filters.get_filter, range(filters.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"In {node.file.filename}, {array.name} is compressed with the HDF5 plugin {code}, which is not "
                "installed. Name the plugin's folder in HDF5_PLUGIN_PATH, or write the file with gzip or lzf."
            )
    return array


def read_matrix(node: Any, path: str) -> np.ndarray:
    """[steps, size]. An array of one number per step becomes a column."""
    array = array_at(node, path)
    check_bytes(f"{array.name} in {node.file.filename}", array.nbytes)
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiu":
        raise LayoutError(f"{array.name} should be a row of numbers for each step")
    return array[()] if array.ndim == 2 else array[()][:, None]


def read_joined(node: Any, paths: Sequence[str]) -> np.ndarray:
    parts = [read_matrix(node, path) for path in paths]
    if len({len(part) for part in parts}) > 1:
        raise LayoutError(f"{', '.join(paths)} differ in their number of steps")
    return np.hstack(parts)


def read_texts(node: Any, name: str) -> list[str]:
    """The distinct strings of the attribute or array of that name. Empty if it is missing or is not text."""
    value, array = node.attrs.get(name), find(node, name)
    if isinstance(array, h5py.Dataset) and h5py.check_string_dtype(array.dtype):
        check_bytes(f"{array.name} in {node.file.filename}", array.nbytes)
        value = array[()]
    texts = (text.decode() if isinstance(text, bytes) else text for text in np.ravel(value).tolist())
    return list(dict.fromkeys(text for text in texts if isinstance(text, str)))


def is_encoded(array: Any) -> bool:
    """Image files are stored as strings, as arrays of bytes, or as the zero-padded rows of a matrix."""
    return array.ndim <= 2


def is_jpeg(array: Any, file: Path) -> bool:
    return is_encoded(array) and (not array.size or _encoded_frame(array, 0, file).startswith(b"\xff\xd8"))


def _encoded_frame(array: Any, step: int, file: Path) -> bytes:
    check_bytes(f"A frame of {file}", array.nbytes // len(array))
    return bytes(array[step])


def read_frames(array: Any, steps: Sequence[int], length: int, file: Path, decode: Callable) -> list[np.ndarray]:
    if array.shape[:1] != (length,):
        raise LayoutError(f"{array.name} has {array.shape[0] if array.ndim else 0} frames for {length} steps")
    if is_encoded(array):
        return [decode(_encoded_frame(array, step, file), file) for step in steps]
    if array.ndim != 4 or array.shape[3] != 3 or array.dtype != np.uint8:
        raise LayoutError(f"{array.name} is {array.dtype} {array.shape}, and should be uint8 [steps, height, width, 3]")
    check_frame_size(file, *array.shape[1:3])
    return [array[step] for step in steps]
