"""The initial simulator states in LIBERO's HDF5 files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from vla_rl.demonstrations.hdf5 import open_file
from vla_rl.demonstrations.hdf5_arrays import find, has, read_matrix, read_texts
from vla_rl.demonstrations.hdf5_libero import demo_names, task_of
from vla_rl.demonstrations.source import reading
from vla_rl.errors import InputError
from vla_rl.utils import limits


def read_libero_replays(file: Path) -> Iterator[tuple[str, str, int, np.ndarray, dict[str, Any]]]:
    """The fields of a `Replay`. Only the first state is read, since a state leaves out that of the controller."""
    with reading(file):
        limits.refuse_lfs_pointer(file)
        with open_file(file) as root:
            names = demo_names(root)
            if not (has(root, "data") and all(has(root, f"data/{name}/states") for name in names)):
                raise InputError(
                    f"{file} has no simulator states in data/demo_N/states, so a curriculum cannot replay it. "
                    "Name LIBERO's own .hdf5 files, or a data set that `vla-rl collect` wrote."
                )
            for name in names:
                demo = find(root, f"data/{name}")
                options = {"state": read_matrix(demo, "states")[0].tolist(), "fixtures": _fixtures(demo)}
                yield f"{name} of {file}", task_of(file), 0, read_matrix(demo, "actions"), options


def _fixtures(demo: Any) -> dict[str, list[float]]:
    """The position and quaternion of each body that has no joint, which a state leaves out too."""
    models = map(ElementTree.XML, read_texts(demo, "model_file"))  # regenerated files have none
    return {
        body.get("name", ""): [float(x) for x in f"{body.get('pos', '0 0 0')} {body.get('quat', '1 0 0 0')}".split()]
        for model in models
        for body in model.iterfind("worldbody/body")
        if body.find("joint") is None and body.find("freejoint") is None
    }
