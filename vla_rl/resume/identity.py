"""What a checkpoint's weights alone do not say."""

import hashlib

from vla_rl.checkpoint import Checkpoint


def small_files(checkpoint: Checkpoint) -> str:
    """A digest of its statistics, tokenizer and the like, wherever they come from."""
    folders = filter(None, (checkpoint.folder, checkpoint.settings.fallback_path))
    digest = hashlib.sha256()
    for name in sorted({file.name for folder in folders for file in folder.glob("*.json") if file.is_file()}):
        with checkpoint.file(name).open("rb") as file:
            digest.update(file.read(1 << 26))
    return digest.hexdigest()[:12]
