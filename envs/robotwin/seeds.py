"""Lists of scene seeds, in SimpleVLA-RL's format: `{task: {"success_seeds": [...]}}`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vla_rl.config.files import read_json
from vla_rl.errors import InputError, MachineError, unknown, unknown_version
from vla_rl.utils import limits

FORMAT_VERSION = 1
# The ranges that SimpleVLA-RL's and RLinf's lists were screened from.
UNSCREENED = {"train": range(100_000, 100_100_000), "validation": range(100_100_000, 2**32)}


@dataclass(frozen=True)
class SeedList:
    seeds: Sequence[int]
    screening: str  # "expert", "stability", "unknown" or "none"
    screened_on: dict[str, Any] = field(default_factory=dict)  # task_config and embodiment, if the file says


def read_seeds(file: Path, task: str) -> SeedList:
    if not file.exists():
        raise MachineError(f"There is no seed list at {file}. Make one with `vla-rl seeds`, or leave the key out.")
    lists = read_json(file)
    if task not in lists:
        raise unknown(f"task in {file}:", task, lists)
    entry = lists[task] if isinstance(lists[task], dict) else {}
    if entry.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise unknown_version(file)
    seeds = entry.get("success_seeds")
    if not isinstance(seeds, list) or not seeds:
        raise InputError(f'{file} has no seeds for {task}. It should read {{"{task}": {{"success_seeds": [1, 2]}}}}.')
    if len(seeds) > limits.SEEDS:
        raise limits.past(f"The list for {task} in {file}", limits.SEEDS, "seeds", "Keep its first ones.")
    seen: set[int] = set()
    for seed in seeds:
        if type(seed) is not int or not 0 <= seed < 2**32:
            raise InputError(f"{file} has the seed {seed!r} for {task}. Write whole numbers below 2**32, unquoted.")
        if seed in seen:
            raise InputError(f"{file} lists the seed {seed} twice for {task}, so it would count twice. Keep one.")
        seen.add(seed)
    # SimpleVLA-RL's files do not name their screening, but they count the expert's failures.
    screening = entry.get("screening", "expert" if "play_once_fail_seeds" in entry else "unknown")
    return SeedList(seeds, str(screening), {key: entry[key] for key in ("task_config", "embodiment") if key in entry})
