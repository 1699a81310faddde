"""From a checkpoint to a folder that the model's original code loads."""

import shutil
import uuid
from pathlib import Path

from safetensors import SafetensorError

from vla_rl.checkpoint import Checkpoint
from vla_rl.errors import InputError, RunError
from vla_rl.storage import readers
from vla_rl.storage.manifest import HASHES, hash_file, write_hashes


def check_destination(destination: Path) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder. Name a new one.")
    if destination == Path.cwd() or destination.is_mount():  # the finished folder is renamed over it
        raise InputError(f"{destination} is the working folder or a mount point. Name a new folder inside it.")


def export(checkpoint: Checkpoint, destination: Path, precision: str | None = None, adapter: bool = False) -> None:
    """`destination` appears only once it is complete. With `adapter`, a LoRA checkpoint is not merged."""
    if adapter and checkpoint.base is checkpoint:
        raise InputError(f"{checkpoint.settings.path} was not trained with LoRA. Leave --adapter out.")
    partial = destination.with_name(f".{destination.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write in {destination.parent}: {error.strerror}. Name another folder.") from None
    try:
        with readers.reading(checkpoint.folder):
            if adapter:
                for file in filter(Path.is_file, checkpoint.folder.iterdir()):  # without resume/
                    shutil.copyfile(file, partial / file.name)
            else:
                checkpoint.export(partial, precision)
            base = checkpoint.as_base(checkpoint.sha256()) if adapter else None
            checkpoint.write_record(partial, checkpoint.trained_with(), base)
        files = sorted(file for file in partial.rglob("*") if file.is_file() and file.name != HASHES)
        write_hashes(partial, {str(file.relative_to(partial)): hash_file(file) for file in files})
        partial.rename(destination)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Nothing was exported to {destination}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
