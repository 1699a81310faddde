"""LIBERO's meshes and textures, which hf-libero does not ship."""

import os
from pathlib import Path

from vla_rl.errors import InputError

from .benchmark import package_folder

HUB_DATASET = "lerobot/libero-assets"
_PARTS = (
    "articulated_objects",
    "scenes",
    "stable_hope_objects",
    "stable_scanned_objects",
    "textures",
    "turbosquid_objects",
)


def find_assets(named: str | os.PathLike[str] | None = None) -> Path:
    """The named folder, else `LIBERO_ASSETS`, else a copy that hf-libero already has, else the Hub's."""
    if named := named or os.environ.get("LIBERO_ASSETS"):
        folder = Path(named).expanduser().resolve()
        if missing := _missing(folder):
            problem = f"lacks {', '.join(missing)}" if folder.is_dir() else "is not a folder"
            raise InputError(
                f"The LIBERO assets path {folder} {problem}. Point LIBERO_ASSETS (or env.assets) at LIBERO's "
                f"`assets` folder, or unset it to download {HUB_DATASET} from the Hugging Face Hub."
            )
        return folder
    for folder in (package_folder() / "assets", Path.home() / ".cache" / "libero" / "assets"):
        if not _missing(folder):
            return folder
    return find_assets(_download())


def _missing(folder: Path) -> list[str]:
    return [part for part in _PARTS if not (folder / part).is_dir()]


def _download() -> str:
    from huggingface_hub import snapshot_download

    try:
        return str(snapshot_download(HUB_DATASET, repo_type="dataset"))
    except Exception as error:  # the client's errors have no common base
        raise InputError(
            f"LIBERO's assets are not here, and the Hugging Face Hub did not give {HUB_DATASET}. On a machine with a "
            f"network, run `hf download {HUB_DATASET} --repo-type dataset --local-dir FOLDER`, then set "
            f"LIBERO_ASSETS=FOLDER.\n{type(error).__name__}: {error}"
        ) from None
