"""The recorded episodes and robots that the tests use too. They are kept beside the repository."""

from pathlib import Path

SHARED = Path(__file__).absolute().parents[3] / "shared"


def shared(*parts: str) -> Path:
    if not (path := SHARED.joinpath(*parts)).exists():
        raise SystemExit(f"This benchmark needs the reference data in {path}.")
    return path
