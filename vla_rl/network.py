"""Fetching from the Hugging Face Hub, on machines that are often offline."""

import contextlib
import urllib.error
import urllib.request
from pathlib import Path

_PATIENCE_SECONDS = 5


def answers(url: str) -> bool:
    """A compute node's firewall often drops packets without a word, and the clients would wait for minutes."""
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=_PATIENCE_SECONDS).close()
    except urllib.error.HTTPError:
        return True
    except (OSError, ValueError):
        return False
    return True


def from_hub(
    repo: str,
    patterns: list[str] | None = None,
    *,
    download: bool = True,
    repo_type: str = "model",
    revision: str | None = None,
) -> Path:
    """A repository's folder in the cache. The network is used only if a file is missing. Raises `ConnectionError`."""
    from huggingface_hub import constants, snapshot_download

    def snapshot(offline: bool) -> Path:
        found = snapshot_download(
            repo, repo_type=repo_type, revision=revision, allow_patterns=patterns, local_files_only=offline
        )
        return Path(str(found))

    with contextlib.suppress(OSError, ValueError):
        return snapshot(offline=True)
    if not download:
        raise ConnectionError("it has not been downloaded yet")
    if constants.HF_HUB_OFFLINE:
        raise ConnectionError("it has not been downloaded, and HF_HUB_OFFLINE is set")
    if not answers(constants.ENDPOINT):
        raise ConnectionError(f"it has not been downloaded, and {constants.ENDPOINT} does not answer")
    try:
        return snapshot(offline=False)
    except Exception as error:  # the client's errors have no common base
        raise ConnectionError(f"{type(error).__name__}: {error}") from None
