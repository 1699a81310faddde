"""LIBERO-Pro: each task of a LIBERO suite again, with other objects, places, words or goal."""

import math
from pathlib import Path

from vla_rl.platforms import libero_instruction
from vla_rl.storage.digests import digest_of
from vla_rl.utils.network import from_hub

from . import benchmark
from .additions import NewObject
from .forks import Folder, Fork, ForkInstructions
from .tasks import StateFile, Task, bddl_text, categories, language

KINDS = ("object", "swap", "lan", "task")
SUITES = {f"{base}_{kind}": base for base in benchmark.FORKED_SUITES for kind in KINDS}
TASKS_DATASET, ASSETS_DATASET = "zhouxueyang/LIBERO-Pro", "RLinf/LIBERO-PRO-assets"
_UPRIGHT = ((math.pi / 2, math.pi / 2), "z")
_TURNED = {"blue_ketchup": _UPRIGHT, "yellow_milk": _UPRIGHT}
_LIKE = {  # by folder: each new category, and LIBERO's that it behaves like
    "articulated_objects": {"yellow_cabinet": "wooden_cabinet", "yellow_stove": "flat_stove"},
    "stable_hope_objects": {
        "bigger_alphabet_soup": "alphabet_soup",
        "blue_ketchup": "ketchup",
        "green_bbq_sauce": "bbq_sauce",
        "green_butter": "butter",
        "green_chocolate_pudding": "chocolate_pudding",
        "red_cream_cheese": "cream_cheese",
        "red_salad_dressing": "salad_dressing",
        "yellow_milk": "milk",
        "yellow_tomato_sauce": "tomato_sauce",
    },
    "stable_scanned_objects": {
        "bigger_akita_black_bowl": "akita_black_bowl",
        "black_bowl": "akita_black_bowl",
        "red_basket": "basket",
        "yellow_plate": "plate",
    },
    "turbosquid_objects": {"brown_rack": "wine_rack", "white_bottle": "wine_bottle", "yellow_moka_pot": "moka_pot"},
}
_FOLDERS = {category: folder for folder, new in _LIKE.items() for category in new}


class Pro(Fork):
    title, variable, trials = "LIBERO-Pro", "LIBERO_PRO_ROOT", benchmark.TRIALS

    def __init__(self, suite: str, root: Folder, assets: Folder, instructions: ForkInstructions) -> None:
        super().__init__(suite, root, assets, instructions)
        self.base, _, self._kind = suite.rpartition("_")
        self.names = benchmark.task_names(self.base)

    def __getitem__(self, task: int) -> Task:
        name, bddl = self.names[task], self._bddl(task)
        # In the other two kinds, the file's name is right, and its text is not what policies were trained on.
        is_reworded = self._kind in ("lan", "task") and not self._from_file_name
        instruction = language(bddl, name).lower() if is_reworded else libero_instruction(name)
        objects = tuple(self._object(category) for category in categories(bddl) if category in _FOLDERS)
        return Task(name, instruction, bddl, self.suite, self._states(task), objects=objects)

    def kind(self, task: int) -> str:
        return self._kind

    def digest_tasks(self) -> str:
        tasks = range(len(self.names))
        return digest_of(b"".join(self._bddl(task).encode() + self._states(task).read().tobytes() for task in tasks))

    def fetch_tasks(self, download: bool) -> Path:
        patterns = [f"{part}/{suite}/*" for part in ("bddl_files", "init_files") for suite in SUITES]
        return from_hub(TASKS_DATASET, patterns, download=download, repo_type="dataset")

    def fetch_assets(self, download: bool) -> Path:
        patterns = [f"{folder}/{category}[./]*" for category, folder in _FOLDERS.items()]
        return from_hub(ASSETS_DATASET, patterns, download=download, repo_type="dataset")

    def _bddl(self, task: int) -> str:
        return bddl_text(self._file("bddl_files", self.suite, f"{self.names[task]}.bddl"))

    def _states(self, task: int) -> StateFile:
        name = f"init_files/{self.suite}/{self.names[task]}.pruned_init"
        return StateFile(self._file(name + ".npz" * (self.root / f"{name}.npz").exists()), self.trials)

    def _object(self, category: str) -> NewObject:
        folder = _FOLDERS[category]
        xml = f"{folder}/{category}.xml" if folder == "articulated_objects" else f"{folder}/{category}/{category}.xml"
        like, rotation = _LIKE[folder][category], _TURNED.get(category)
        return self._complete(xml, lambda file: NewObject(category, file, like, rotation))
