"""Fetching from the Hugging Face Hub, on machines that are often offline."""

import functools
import urllib.error
import urllib.request
from pathlib import Path

_TIMEOUT_SECONDS = 5


@functools.cache
def answers(url: str) -> bool:
    """A compute node's firewall often drops packets silently, and the clients would wait for minutes."""
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=_TIMEOUT_SECONDS).close()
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
    """A repository's folder in the cache, completed if the Hub can be reached. Raises `ConnectionError`."""
    from huggingface_hub import constants, snapshot_download

    if not download:
        obstacle = "this command downloads nothing"
    elif constants.HF_HUB_OFFLINE:
        obstacle = "HF_HUB_OFFLINE is set"
    else:
        obstacle = "" if answers(constants.ENDPOINT) else f"{constants.ENDPOINT} does not answer"
    try:
        found = snapshot_download(
            repo, repo_type=repo_type, revision=revision, allow_patterns=patterns, local_files_only=bool(obstacle)
        )
    except Exception as error:  # the client's errors have no common base
        cause = f"it has not been downloaded, and {obstacle}" if obstacle else f"{type(error).__name__}: {error}"
        raise ConnectionError(cause) from None
    return Path(str(found))
