"""resume/manifest.json: a checkpoint's files with their hashes, and the run's progress."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from vla_rl.config.files import read_record
from vla_rl.errors import InputError
from vla_rl.utils.disk import sha256_of, write_whole

FORMAT_VERSION = 1
RESUME = "resume"  # the folder, within a checkpoint, that only resuming needs
MANIFEST = f"{RESUME}/manifest.json"
HASHES = "vla_rl.sha256"  # in sha256sum's format. It stays when resume/ is pruned


class FileHash(BaseModel):
    """A saved file's size and hash."""

    bytes: int
    sha256: str


class Written(NamedTuple):
    """One rank's share of a checkpoint."""

    files: dict[str, FileHash]  # by name
    error: str | None = None

    def merged(self, other: "Written") -> "Written":
        return Written(self.files | other.files, self.error or other.error)


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    scheduled: bool  # if not, it exists only to resume from, and the next one replaces it
    progress: dict[str, Any]  # the training loop's own
    files: dict[str, FileHash]  # by path within the checkpoint
    # Checkpoints to keep if train.keep_checkpoints is not set, chosen when the run began. None keeps all.
    default_keep: int | None = None


def hash_file(file: Path) -> FileHash:
    """Flushes the file to the disk and hashes it. It gets the permissions that its folder got from the umask."""
    with contextlib.suppress(OSError):  # some mounts have no permissions
        file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors writes for the owner alone
    sync(file)
    return FileHash(bytes=file.stat().st_size, sha256=sha256_of(file))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_hashes(checkpoint: Path, files: dict[str, FileHash]) -> None:
    lines = (f"{saved.sha256}  {name}\n" for name, saved in files.items() if not name.startswith(f"{RESUME}/"))
    write_whole(checkpoint / HASHES, "".join(lines))


def write_manifest(checkpoint: Path, manifest: Manifest) -> None:
    if not (checkpoint / HASHES).exists():
        write_hashes(checkpoint, manifest.files)
    write_whole(checkpoint / MANIFEST, json.dumps(manifest.model_dump(), indent=1) + "\n")
    for path in (checkpoint / RESUME, checkpoint):
        sync(path)


def read_manifest(checkpoint: Path) -> Manifest | None:
    """None for a checkpoint of weights alone."""
    file = checkpoint / MANIFEST
    return read_record(file, Manifest, FORMAT_VERSION) if file.exists() else None


def verify(checkpoint: Path, manifest: Manifest) -> None:
    """Without this, a missing shard would resume with part of Adam's state unset, and no error."""
    present = {str(file.relative_to(checkpoint)): file for file in checkpoint.rglob("*") if file.is_file()}
    for name, saved in manifest.files.items():
        if name not in present:
            raise _damaged(checkpoint, f"{name} is missing")
        if (size := present[name].stat().st_size) != saved.bytes:
            problem = "is truncated" if size < saved.bytes else "has changed"
            raise _damaged(checkpoint, f"{name} {problem}: it has {size} bytes, and was saved with {saved.bytes}")
    with ThreadPoolExecutor(4) as threads:
        hashes = threads.map(sha256_of, (present[name] for name in manifest.files))
        for (name, saved), found in zip(manifest.files.items(), hashes, strict=True):
            if found != saved.sha256:
                raise _damaged(checkpoint, f"{name} has changed since it was saved")


def _damaged(checkpoint: Path, problem: str) -> InputError:
    return InputError(
        f"Cannot resume from {checkpoint}: {problem}. If the run was copied here, copy it again. Otherwise start a "
        "new output_dir, with model.path naming a checkpoint whose weights are intact."
    )
