"""A run keeps a copy of the files that hold its user's reward, advantage and loss."""

from pathlib import Path

from vla_rl.algorithms.custom import custom_names, digest, file_of
from vla_rl.config.files import read_json
from vla_rl.config.schema import Config
from vla_rl.errors import InputError
from vla_rl.runs.changes import describe_functions
from vla_rl.runs.folder import RECORD


def keep_sources(config: Config, folder: Path) -> None:
    """Each version has its hash in its name, so one that allow_changes lets in does not replace the one before."""
    now = describe_functions(config)
    for role, name in custom_names(config.algorithm).items():
        key, file = f"algorithm.{role}", file_of(name)
        # Restarted ranks have read the file again.
        if now.get(key) != read_json(folder / RECORD)["settings"][key]:
            raise InputError(
                f"{file} has changed since the job began. Put it back, or run the command again with "
                f"allow_changes=[{key}]."
            )
        source = file.read_bytes()
        copy = folder / "algorithm" / f"{file.stem.removesuffix(f'.{digest(source)}')}.{digest(source)}.py"
        if not copy.is_file() or copy.read_bytes() != source:
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(source)
