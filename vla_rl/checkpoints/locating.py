"""From `model.path` to a checkpoint's folder: on disk, in a run, or in the Hub's cache."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError, MachineError
from vla_rl.runs import folder as run_folder
from vla_rl.runs.folder import RunFolder
from vla_rl.storage import readers
from vla_rl.storage.hashes import SavedHashes
from vla_rl.storage.manifest import HASHES
from vla_rl.storage.record import PLATFORM
from vla_rl.utils.network import from_hub

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The shards come once these have been checked.
_SMALL_FILES = ["*.json", PLATFORM, HASHES, "*_checkpoint.pt", "*--checkpoint.pt", "action_head*", "proprio_projector*"]
_RLINF_PARTS = ("dcp_checkpoint", "model_state_dict", "local_shard_checkpoint", "*.distcp", "full_weights.pt")


@dataclass(frozen=True)
class Location:
    folder: Path
    path: str  # the name under which to record it: the folder, or a Hub id
    hold: readers.Hold | None = None

    @property
    def is_on_hub(self) -> bool:
        return self.path != str(self.folder)

    def fetch(self, names: list[str]) -> None:
        if self.is_on_hub:
            _from_hub(self.path, names, revision=self.folder.name)  # a snapshot's folder is named after its commit
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            if missing == ["model.safetensors"] and any(self.folder.glob("pytorch_model*.bin*")):
                raise InputError(
                    f"{self.path} has its weights as pytorch_model*.bin, which is pickled and is not read. Convert "
                    "them: load the model with its own code, and call save_pretrained(DEST, safe_serialization=True)."
                )
            raise InputError(f"The checkpoint {self.folder} lacks {', '.join(missing)}. Download or copy it again.")


def locate(path: str, download: bool, revision: str | None = None) -> Location:
    """Its small files are checked against their saved hashes."""
    named = expand_home(path)
    location = _on_disk(named) if named.is_dir() else _on_hub(path, download, revision)
    with readers.reading(location.folder):
        SavedHashes(location.folder).check_small_files(whole=location.folder.parent.name != "snapshots")
    return location


def _on_disk(named: Path) -> Location:
    while True:
        folder = [named, *RunFolder(named).checkpoints()][-1].resolve()
        held = readers.hold(folder)
        if folder.is_dir() or [named, *RunFolder(named).checkpoints()][-1].resolve() == folder:
            break  # otherwise a live run has just replaced it
    if (folder / run_folder.RECORD).exists() and not (folder / "config.json").exists():
        raise InputError(
            f"The run in {folder} has saved no checkpoint. Wait for its first, or name a run of `train` or `sft`."
        )
    if folder.name == "checkpoints" and RunFolder(folder.parent).checkpoints():
        raise InputError(f"{folder} holds a run's checkpoints. Name one of them, or {folder.parent} for the latest.")
    if folder.name.startswith("models--") and (snapshots := sorted(folder.glob("snapshots/*"))):
        raise InputError(f"{folder} is in the Hub's cache. Name the model by its Hub id, or as {snapshots[-1]}.")
    _refuse_trainer_folder(folder)
    return Location(folder, str(folder), held)


def _on_hub(path: str, download: bool, revision: str | None) -> Location:
    named, repo = expand_home(path), path.rstrip("/")
    if named.exists():
        raise InputError(f"model.path={path} is a file. Name the folder that holds config.json.")
    if named.parent.name == "checkpoints" and (named.parent.parent / run_folder.RECORD).exists():
        raise _not_in_run(named)
    absent = MachineError(f"model.path={path} does not exist. Name a checkpoint folder, or a Hub id as owner/name.")
    if not _HUB_ID.fullmatch(repo):
        raise absent
    # A mistyped run must not fetch a stranger's model. Any other folder may just share its name with a Hub owner.
    among_runs = named.parent.is_dir() and (named.parent.name == "runs" or any(named.parent.glob("*/run.json")))
    try:
        return Location(_from_hub(repo, _SMALL_FILES, download=download and not among_runs, revision=revision), repo)
    except MachineError:
        if among_runs:
            raise absent from None
        raise


def _not_in_run(named: Path) -> InputError:
    run = named.parent.parent
    kept = ", ".join(folder.name for folder in RunFolder(run).checkpoints()) or "none"
    if named.name == "best" and not named.is_symlink():
        cause = "has no best checkpoint: only a run that validates, with eval.every above 0, picks one"
    else:
        cause = f"has no checkpoint {named.name}: it was pruned (train.keep_checkpoints), or has not been saved"
    return MachineError(f"The run in {run} {cause}. Its checkpoints are: {kept}. The run's folder means the latest.")


def _from_hub(repo: str, patterns: list[str], **options: Any) -> Path:
    try:
        return from_hub(repo, patterns, **options)
    except ConnectionError as error:
        raise MachineError(
            f"model.path={repo} does not exist as a folder here, and the Hugging Face Hub did not give it: {error}\n"
            "Check the name. If this machine is offline, run `vla-rl download` with the same arguments on one that "
            "shares its home folder or HF_HOME."
        ) from None


def _refuse_trainer_folder(folder: Path) -> None:
    """What verl and RLinf save while they train is pickled, and split by rank."""
    if any(folder.glob("*.safetensors*")) or (folder / "lora_adapter").is_dir():
        return
    actor = folder / "actor" if (folder / "actor").is_dir() else folder
    for inner in (actor, actor / "huggingface"):
        if any(inner.glob("*.safetensors")):
            raise InputError(f"{folder} is a trainer's folder. Name the checkpoint inside it: {inner}")
    if steps := sorted(actor.glob("global_step_*"), key=lambda step: (len(step.name), step.name)):
        raise InputError(f"{folder} holds a trainer's saved steps. Name one of them, such as {steps[-1]}")
    verl = (
        "verl converts it with `python -m verl.model_merger merge --backend fsdp "
        f"--local_dir {actor} --target_dir DEST`."
    )
    rlinf = (
        "RLinf converts it with `python -m rlinf.utils.ckpt_convertor.fsdp_convertor.convert_pt_to_hf "
        f"convertor.ckpt_path={actor / 'model_state_dict' / 'full_weights.pt'} convertor.save_path=DEST`, after "
        "convert_dcp_to_pt.py if that file is absent."
    )
    if any(actor.glob("model_world_size_*_rank_*.pt")):
        advice = verl
    elif any(file for part in _RLINF_PARTS for file in actor.glob(part)):
        advice = rlinf
    elif actor.name == "actor" and actor.parent.name.startswith("global_step_"):
        advice = f"{verl} {rlinf}"
    else:
        return
    raise InputError(
        f"{folder} is a trainer's raw checkpoint, whose pickled weights vla-rl does not read. Convert it to Hugging "
        f"Face's layout, with config.json and safetensors, and name DEST instead. {advice}"
    )
