"""The hashes that are saved with a checkpoint, and checking its files against them."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vla_rl.config.files import read_json
from vla_rl.errors import InputError
from vla_rl.storage.manifest import HASHES, MANIFEST, RESUME, read_manifest
from vla_rl.storage.record import PLATFORM, RECORD
from vla_rl.utils.disk import sha256_of
from vla_rl.utils.limits import JSON_BYTES, read_limited, refuse_lfs_pointer

_LINE = re.compile(r"([0-9a-f]{64}) [ *](.+)")
_WEIGHTS = (".safetensors", ".pt", ".factors")
_BLOCK_BYTES = 1 << 24


class SavedHashes:
    """Empty for a checkpoint that other code saved."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if (folder / HASHES).exists():
            self._source, listed = folder / HASHES, _read_lines(folder / HASHES)
        else:  # earlier releases kept hashes only for resuming
            self._source, manifest = folder / MANIFEST, read_manifest(folder)
            listed = {name: saved.sha256 for name, saved in manifest.files.items()} if manifest else {}
        if any(Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name for name in listed):
            raise InputError(f"{self._source} should list files of its own folder. Download or copy it again.")
        self.files = {folder / name: found for name, found in listed.items() if not name.startswith(f"{RESUME}/")}

    def check_config_files(self, whole: bool = True) -> None:
        """Weight files only have to exist. If not `whole`, the folder is a download that will be completed later."""
        # Without its record, a checkpoint counts as one that other code saved, and its settings are asked for.
        optional = () if (self._folder / RECORD).exists() else (RECORD, PLATFORM)
        for file in self.files:
            if not file.exists():
                if whole and file.name not in optional:
                    raise self._refusal(file, "is missing")
            elif file.suffix not in _WEIGHTS:
                refuse_lfs_pointer(file)
                self.check(file, sha256_of(file))

    def check(self, file: Path, found: str) -> None:
        if self.files.get(file, found) != found and not self._only_gained_auto_map(file):
            raise self._refusal(file, "has changed since it was saved")

    def _only_gained_auto_map(self, file: Path) -> bool:
        """OpenVLA-OFT's loader adds that key to the config.json of an export. vla-rl never reads it."""
        if file.name != "config.json":
            return False
        exported = {key: value for key, value in read_json(file).items() if key != "auto_map"}
        return hashlib.sha256(f"{json.dumps(exported, indent=2)}\n".encode()).hexdigest() == self.files[file]

    def _refusal(self, file: Path, problem: str) -> InputError:
        entry = "line" if self._source.name == HASHES else "entry"
        return InputError(
            f"{file} {problem}. Download or copy it again, or use another checkpoint. If you did that on purpose, "
            f"delete the {entry} for {file.relative_to(self._folder)} in {self._source}."
        )


def hash_weights(files: Iterable[Path], saved: Collection[SavedHashes]) -> str:
    """The hash of the concatenated files. The same read checks each file that has a saved hash."""
    total = hashlib.sha256()
    with ThreadPoolExecutor(1) as other_thread:
        for file in files:
            owners, own = [hashes for hashes in saved if file in hashes.files], hashlib.sha256()
            with file.open("rb") as stream:
                while block := stream.read(_BLOCK_BYTES):
                    added = other_thread.submit(total.update, block)
                    if owners:
                        own.update(block)
                    added.result()
            for hashes in owners:
                hashes.check(file, own.hexdigest())
    return total.hexdigest()


def _read_lines(file: Path) -> dict[str, str]:
    try:
        lines = [line.strip() for line in read_limited(file, JSON_BYTES).decode("utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {file} as UTF-8 text: {error}. Download or copy it again.") from None
    listed = {}
    for number, line in enumerate(lines, 1):
        if entry := _LINE.fullmatch(line):
            listed[entry[2]] = entry[1]
        elif line:
            raise InputError(f"{file}, line {number}: expected a hash and a file name, as sha256sum prints them.")
    return listed
