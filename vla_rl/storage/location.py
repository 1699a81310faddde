"""A checkpoint's folder, on disk or in the Hugging Face Hub's cache, and the weight files in it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.config.files import read_json
from vla_rl.errors import InputError, MachineError
from vla_rl.storage.readers import Hold
from vla_rl.storage.record import RECORD
from vla_rl.utils.network import from_hub

NO_FOLDER = Path(os.devnull)  # of a model that starts from random weights. On every node, it holds no files
INDEX, ONLY_SHARD = "model.safetensors.index.json", "model.safetensors"
_SHARD = re.compile(r"[^/\0]{1,200}\.safetensors")


@dataclass(frozen=True)
class Location:
    folder: Path
    path: str  # the name under which to record it: the folder, or a Hub id
    hold: Hold | None = None

    @property
    def is_on_hub(self) -> bool:
        return self.path != str(self.folder)

    def fetch(self, names: list[str]) -> None:
        """Downloads these files if it is on the Hub, and checks that they are there."""
        if self.is_on_hub:
            snapshot(self.path, names, revision=self.folder.name)  # a snapshot's folder is named after its commit
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            if missing == [ONLY_SHARD] and any(self.folder.glob("pytorch_model*.bin*")):
                raise InputError(
                    f"{self.path} has its weights as pytorch_model*.bin, which is pickled and is not read. Convert "
                    "them: load the model with its own code, and call save_pretrained(DEST, safe_serialization=True)."
                )
            raise InputError(f"The checkpoint {self.folder} lacks {', '.join(missing)}. Download or copy it again.")

    def shards(self) -> list[str]:
        """The weight files, in Hugging Face's layout."""
        return sorted(set(self.weight_map().values())) if (self.folder / INDEX).exists() else [ONLY_SHARD]

    def weight_map(self) -> dict[str, str]:
        """Each tensor's file, according to the index."""
        files = read_json(self.folder / INDEX).get("weight_map")
        if not (isinstance(files, dict) and files and all(_SHARD.fullmatch(str(name)) for name in files.values())):
            raise InputError(f"{self.folder / INDEX} should list files of its own folder. Download it again.")
        return files


def looks_like_checkpoint(folder: Path) -> bool:
    """Every layout has one of these files: openpi's may have only weights, and a plugin's has no config.json."""
    return any((folder / name).exists() for name in ("config.json", RECORD, ONLY_SHARD, INDEX))


def hub_id_of(path: str | None) -> str:
    """For a Hub id, or its folder in the Hub's cache. Empty for a path of any other form."""
    cached = re.search(r"(?:^|/)models--([^/]+?)--([^/]+)(?:/snapshots/\w+)?/?$", path or "")
    hub_id = "/".join(cached.groups()) if cached else (path or "").rstrip("/")
    return hub_id if hub_id.count("/") == 1 else ""


def snapshot(repo: str, patterns: list[str], **options: Any) -> Path:
    """A model's folder in the Hub's cache, with the files that match."""
    try:
        return from_hub(repo, patterns, **options)
    except ConnectionError as error:
        raise MachineError(
            f"model.path={repo} does not exist as a folder here, and the Hugging Face Hub did not give it: {error}\n"
            "Check the name. If this machine is offline, run `vla-rl download` with the same arguments on one that "
            "shares its home folder or HF_HOME."
        ) from None
