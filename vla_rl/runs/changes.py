"""Which differences between two commands make them different runs."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from vla_rl.algorithms.custom import custom_names, digest, file_of
from vla_rl.checkpoint import Checkpoint
from vla_rl.config.files import read_json
from vla_rl.config.recipe import dotted
from vla_rl.config.roles import declared_roles, role_of
from vla_rl.config.schema import Config
from vla_rl.config.validation import PARAMS, defaults
from vla_rl.errors import InputError
from vla_rl.protocols.naming import file_digests
from vla_rl.runs.earlier import FORMERLY, is_of_earlier_release
from vla_rl.runs.folder import RECORD
from vla_rl.suite import Suite

_FREE = ("machine", "location", "operation", "length")  # the roles of keys that a continued run may change
PROTOCOL, CONFIG_FILES = "protocol", "model.small_files"
_CONTENT = ".sha256"  # after a key that names a file
Changes = dict[str, tuple[Any, Any]]  # before and now, by key


def describe_run(config: Config, suite: Suite) -> dict[str, Any]:
    """The settings, and what the suite read from the files that they name. As it comes back from JSON."""
    read = _describe_functions(config) | {PROTOCOL: suite.protocol(config.eval.trials)}
    read |= {f"{key}{_CONTENT}": digest for key, digest in file_digests(config).items()}
    return json.loads(json.dumps(dotted(config) | read))


def _describe_functions(config: Config) -> dict[str, str]:
    """A user's functions count by their file's content, and not by its path. Only training needs it to exist."""
    return {
        f"algorithm.{role}": f"{name.rpartition(':')[2]} in a file with sha256 {digest(file_of(name).read_bytes())}"
        for role, name in custom_names(config.algorithm).items()
        if os.access(file_of(name), os.R_OK) and file_of(name).is_file()
    }


def keep_sources(config: Config, folder: Path) -> None:
    """Copies the user's reward, advantage and loss into the run. A hash in each name keeps the versions apart."""
    now = _describe_functions(config)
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


def describe_config_files(checkpoint: Checkpoint) -> dict[str, str]:
    """A digest of its statistics, tokenizer and the like, wherever they come from."""
    folders = filter(None, (checkpoint.folder, checkpoint.settings.fallback_path))
    total = hashlib.sha256(checkpoint.base.other_config())
    for name in sorted({file.name for folder in folders for file in folder.glob("*.json") if file.is_file()}):
        with checkpoint.file(name).open("rb") as file:
            total.update(file.read(1 << 26))
    return {CONFIG_FILES: total.hexdigest()[:12]}


def changes_that_matter(before: dict[str, Any], now: dict[str, Any], config: Config, job_name: str) -> Changes:
    # A key that an earlier release did not have behaved as its default does, unless it is listed.
    recorded, before = before, defaults(type(config)) | FORMERLY | before
    if isinstance(old := before.get(PROTOCOL), dict) and is_of_earlier_release(recorded):
        now = now | {PROTOCOL: {part: now[PROTOCOL].get(part) for part in old}}  # that release recorded fewer parts
    declared = declared_roles(type(config))

    def matters(key: str) -> bool:
        if key.endswith(_CONTENT) and key not in recorded:
            return False  # an earlier release did not record it, or the key itself has changed
        role = role_of(key.removesuffix(_CONTENT), declared)
        return role.effect not in _FREE and (role.is_read(job_name, now) or role.is_read(job_name, before))

    now = {key: None for key in before if key.startswith(f"{PARAMS}.")} | now
    changes = {key: (old, new) for key, new in now.items() if matters(key) and (old := before.get(key)) != new}
    if any(key.startswith(("env.", "eval.")) for key in changes):
        changes.pop(PROTOCOL, None)  # it follows from those
    return changes


def spell(changes: Changes) -> str:
    lines = []
    for key, (old, new) in changes.items():
        if key == PROTOCOL:
            parts = sorted(part for part in {*old, *new} if old.get(part) != new.get(part))
            lines.append(f"  {PROTOCOL}: the suite's {', '.join(parts)} changed")
        else:
            lines.append(f"  {key} was {json.dumps(old)}, and is now {json.dumps(new)}")
    return "\n".join(lines)
