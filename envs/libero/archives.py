"""Downloaded zip files, unpacked once into the cache."""

import shutil
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path

from vla_rl.utils import console
from vla_rl.utils.disk import cache_home

_TIMEOUT_SECONDS = 30


def unpacked(name: str, holding: str, fetch: Callable[[Path], Path], download: bool) -> Path:
    """The archive's folder that has the subfolder `holding`. It appears whole or not at all.

    `fetch` gets a temporary folder, and returns the archive. Raises `ConnectionError`.
    """
    folder = cache_home() / "vla-rl" / name
    if folder.is_dir():
        return folder
    if not download:
        raise ConnectionError("they have not been downloaded.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
            zipfile.ZipFile(fetch(Path(scratch))) as archive,
        ):
            console.say(f"Unpacking into {folder}")
            archive.extractall(scratch)
            min(Path(scratch).rglob(f"{holding}/"), key=lambda found: len(found.parts)).parent.rename(folder)
    except (OSError, HTTPException, ValueError, zipfile.BadZipFile) as error:
        if not folder.is_dir():  # or another process was quicker
            raise ConnectionError(str(error)) from None
    return folder


def fetch(url: str, folder: Path) -> Path:
    console.say(f"Downloading {url}")
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, (folder / "archive.zip").open("wb") as file:
        shutil.copyfileobj(response, file)
    return Path(file.name)
