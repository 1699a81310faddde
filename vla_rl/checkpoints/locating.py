"""From `model.path` to a checkpoint's folder: on disk, in a run, or in the Hub's cache."""

import re
from collections.abc import Sequence
from pathlib import Path

from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError, MachineError
from vla_rl.runs.folder import RunFolder
from vla_rl.storage import readers
from vla_rl.storage.hashes import SavedHashes
from vla_rl.storage.location import Location, looks_like_checkpoint, snapshot
from vla_rl.storage.manifest import HASHES
from vla_rl.storage.record import PLATFORM, RUN_RECORD

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_RLINF_PARTS = ("dcp_checkpoint", "model_state_dict", "local_shard_checkpoint", "*.distcp", "full_weights.pt")


def locate(path: str, download: bool, revision: str | None = None, patterns: Sequence[str] = ()) -> Location:
    """From the Hub it fetches the files that show the kind, and those that match `patterns`. Weights come later.

    Config files are checked against their saved hashes.
    """
    named, patterns = expand_home(path), ["*.json", PLATFORM, HASHES, *patterns]
    location = _on_disk(named) if named.is_dir() else _on_hub(path, download, revision, patterns)
    with readers.reading(location.folder):
        SavedHashes(location.folder).check_config_files(whole=location.folder.parent.name != "snapshots")
    return location


def _on_disk(named: Path) -> Location:
    folder = (RunFolder(named).latest_checkpoint() or named).resolve()
    held = readers.hold(folder)
    if not folder.is_dir() and (RunFolder(named).latest_checkpoint() or named).resolve() != folder:
        return _on_disk(named)  # a live run has just replaced it
    if (folder / RUN_RECORD).exists() and not looks_like_checkpoint(folder):
        raise InputError(
            f"The run in {folder} has saved no checkpoint. Wait for its first, or name a run of `train` or `sft`."
        )
    if folder.name == "checkpoints" and RunFolder(folder.parent).checkpoints():
        raise InputError(f"{folder} holds a run's checkpoints. Name one of them, or {folder.parent} for the latest.")
    if folder.name.startswith("models--") and (snapshots := sorted(folder.glob("snapshots/*"))):
        raise InputError(f"{folder} is in the Hub's cache. Name the model by its Hub id, or as {snapshots[-1]}.")
    _refuse_trainer_folder(folder)
    return Location(folder, str(folder), held)


def _on_hub(path: str, download: bool, revision: str | None, patterns: list[str]) -> Location:
    named, repo = expand_home(path), path.rstrip("/")
    if named.exists():
        raise InputError(f"model.path={path} is a file. Name the checkpoint's folder.")
    if named.parent.name == "checkpoints" and (named.parent.parent / RUN_RECORD).exists():
        raise _not_in_run(named)
    absent = MachineError(f"model.path={path} does not exist. Name a checkpoint folder, or a Hub id as owner/name.")
    if not _HUB_ID.fullmatch(repo):
        raise absent
    # A mistyped run folder must not fetch a Hub model. Any other folder may have the same name as a Hub owner.
    among_runs = named.parent.is_dir() and (named.parent.name == "runs" or any(named.parent.glob(f"*/{RUN_RECORD}")))
    try:
        return Location(snapshot(repo, patterns, download=download and not among_runs, revision=revision), repo)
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
