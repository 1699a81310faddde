"""LIBERO's meshes and textures, which hf-libero does not ship."""

import os
from pathlib import Path

from vla_rl.config.validation import expand_home
from vla_rl.errors import MachineError
from vla_rl.storage.digests import digest_of
from vla_rl.utils.network import from_hub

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
_READ = (".xml", ".png", ".jpg", ".obj", ".msh", ".stl")  # by MuJoCo
_SAMPLE_BYTES = 16_384


def find_assets(named: str | os.PathLike[str] | None = None, download: bool = True) -> Path:
    """The named folder, else `LIBERO_ASSETS`, else a copy that hf-libero already has, else the Hub's."""
    if named := named or os.environ.get("LIBERO_ASSETS"):
        folder = expand_home(named).resolve()
        if missing := _missing(folder):
            problem = f"lacks {', '.join(missing)}" if folder.is_dir() else "is not a folder"
            raise MachineError(
                f"The LIBERO assets path {folder} {problem}. Point LIBERO_ASSETS (or env.assets) at LIBERO's "
                f"`assets` folder, or unset it to download {HUB_DATASET} from the Hugging Face Hub."
            )
        return folder
    for folder in (package_folder() / "assets", Path.home() / ".cache" / "libero" / "assets"):
        if not _missing(folder):
            return folder
    try:
        return find_assets(from_hub(HUB_DATASET, download=download, repo_type="dataset"))
    except ConnectionError as error:
        raise MachineError(
            f"LIBERO's assets are not here, and the Hugging Face Hub did not give {HUB_DATASET}: {error}\nRun "
            "`vla-rl download RECIPE` on a machine with a network, or set LIBERO_ASSETS=FOLDER."
        ) from None


def digest_assets(folder: Path) -> str:
    parts = []
    for part in _PARTS:
        for parent, _, names in os.walk(folder / part, followlinks=True):
            for file in (Path(parent, name) for name in names if name.endswith(_READ) and name[0] != "."):
                parts.append((str(file.relative_to(folder)), *fingerprint(file)))
    return digest_of(ascii(sorted(parts)).encode())


def fingerprint(file: Path) -> tuple[int, str]:
    """Its size and a hash. Meshes and textures are too large to read whole, so only their first bytes are hashed."""
    with file.open("rb") as stream:
        return file.stat().st_size, digest_of(stream.read(-1 if file.suffix == ".xml" else _SAMPLE_BYTES))


def _missing(folder: Path) -> list[str]:
    return [part for part in _PARTS if not (folder / part).is_dir()]
