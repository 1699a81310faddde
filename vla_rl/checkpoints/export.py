"""From a checkpoint to a folder that the model's original code loads."""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from vla_rl.checkpoint import Checkpoint
from vla_rl.errors import InputError, RunError
from vla_rl.storage import readers
from vla_rl.storage.manifest import HASHES, hash_file, write_hashes

CARD = "README.md"  # it has no hash, since its owner is meant to edit it


def check_destination(destination: Path) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder. Name a new one.")
    if destination == Path.cwd() or destination.is_mount():  # the finished folder is renamed over it
        raise InputError(f"{destination} is the working folder or a mount point. Name a new folder inside it.")


def export(
    checkpoint: Checkpoint,
    destination: Path,
    precision: str | None,
    adapter: bool,
    trained_with: dict[str, Any],
    card_of: Callable[[Path], str],
) -> None:
    """`destination` appears only once it is complete. With `adapter`, a LoRA checkpoint is not merged.

    `card_of` gives the model card of the folder, once all else is in it.
    """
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
                for file in _own_files(checkpoint):
                    shutil.copyfile(file, partial / file.name)
            else:
                checkpoint.export(partial, precision)
            base = checkpoint.as_base(checkpoint.sha256()) if adapter else None
            checkpoint.write_record(partial, trained_with, base)
        files = sorted(file for file in partial.rglob("*") if file.is_file() and file.name not in (HASHES, CARD))
        write_hashes(partial, {str(file.relative_to(partial)): hash_file(file) for file in files})
        (partial / CARD).write_text(card_of(partial), encoding="utf-8", errors="replace")
        partial.rename(destination)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Nothing was exported to {destination}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _own_files(adapter: Checkpoint) -> list[Path]:
    """Without resume/ and the critic, and without notes or keys that were left in its folder."""
    hashed = adapter.saved_hashes[0].files
    needed = {*adapter.weight_files(), "adapter_config.json", *adapter.base.config_files()}
    files = filter(Path.is_file, adapter.folder.iterdir())
    return [file for file in files if file in hashed or file.name in needed or not (hashed or file.name[0] == ".")]
