"""Takes this machine's paths and the user's secrets out of what is published."""

import json
import mmap
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from vla_rl.errors import InputError
from vla_rl.utils.limits import JSON_BYTES

FOLDER = "path/to/"  # in place of a path's folders. With its two slashes, the result is never taken for a Hub id
SECRET = "REDACTED"
_FOLDERS = re.compile(
    r"""(?<![\w./<~*)}%-])(?:
        (?:
            (?:file|s3a?|gs|gcs|az|abfss?|wasbs?|oss|r2|hdfs|ssh|sftp):(?=//)  # an address in storage
            | ~\w*
            | (?:\./)?\.\.(?=/[^/\n]*/)  # ../NAME has no folder to hide
            | (?!(?<=:)//)  # not the rest of another URL
        )
        # A folder may have spaces and commas, but not before the next path.
        (?:/+[^/\n]*[^/\s,=:\["'](?<![\s,=]~)(?<![\s,=]\.\.))*/+
        | [A-Za-z]:\\(?:[^\\\n]*\\)*
    )(?=[^\s/>])""",
    re.VERBOSE,
)
_SECRET_NAME = re.compile(r"(?i)(?:^|[._-])(?:(?:api|access|private)_?key|secret|passw(?:or)?d|credentials?)(?:$|_)")
_TOKEN_NAME = re.compile(r"(?i)(?:^|[._-])token$")
# Too long to occur by chance. It is neither a tokenizer's token, nor the shard that holds a ViT's cls_token.
_TOKEN = re.compile(r"[\w.+/=-]{16,}(?<!\.safetensors)")
_IN_TEXT = re.compile(
    r"""\bhf_(?:[A-Za-z0-9]{30,}|oauth_[\w.-]+)             # a token of the Hub
    | (?<=://)[^/\s@]+(?=@)                                 # a login in a URL
    | (?:(?<=[?&_]token=)|(?<=api_key=)|(?<=Signature=)|(?<=[?&]sig=))[\w.%-]{16,}""",
    re.VERBOSE,
)
_VOCABULARIES = ("tokenizer.json", "vocab.json", "merges.txt")  # have tokens such as "/usr", and no field for a path


def redact(value: Any, name: str = "") -> Any:
    """A copy of some text, or of any JSON value. `name` is the value's key."""
    if isinstance(value, dict):
        redacted = {redact(key): redact(item, key) for key, item in value.items()}
        if len(redacted) < len(value):
            raise InputError(f"Some of these names differ only in their folders: {list(value)!r:.300}. Rename them.")
        return redacted
    if isinstance(value, list | tuple):
        return [redact(item, name) for item in value]
    if isinstance(value, int) and not isinstance(value, bool) and _SECRET_NAME.search(name):
        return SECRET
    if not isinstance(value, str):
        return value
    if value and _is_secret(name, value):
        return SECRET
    for secret in _secrets():
        value = value.replace(secret, SECRET)
    return _FOLDERS.sub(FOLDER, _IN_TEXT.sub(SECRET, value))


def redacted_file(file: Path) -> bytes | None:
    """The content to publish in its place, or None if it has nothing private. Only JSON can be rewritten."""
    if file.name in _VOCABULARIES:
        return None
    content = None
    try:
        if file.suffix == ".json":
            stored = json.loads(file.read_bytes())
            if (redacted := redact(stored)) != stored:
                content = (json.dumps(redacted, indent=2) + "\n").encode()
        elif found := _private_part(file):
            raise InputError(f"{file} holds {found}, so nothing was uploaded. Take it out, or move the file away.")
    except (OSError, json.JSONDecodeError, UnicodeError, SafetensorError) as error:
        raise InputError(f"{file} cannot be checked ({error}), so nothing was uploaded. Fix it or move it.") from None
    return content


def _private_part(file: Path) -> str | None:
    if file.suffix in (".safetensors", ".factors"):
        with safe_open(file, framework="numpy") as tensors:
            header = [tensors.metadata(), tensors.keys()]
        return "a path or a secret in its metadata" if redact(header) != header else None
    if not (size := file.stat().st_size):
        return None
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if size <= JSON_BYTES and content.find(b"\0") < 0:
            for number, line in enumerate(content[:].decode(errors="replace").splitlines(), 1):
                if redact(line) != line or any(map(_is_assigned_secret, re.findall(r"([\w.-]+)[=:] ?(\S+)", line))):
                    return f"a path or a secret in line {number}"
            return None
        places = {Path.home(), Path.cwd(), file.parent}
        known = [*_secrets(), *(f"{place}/" for place in places if place != place.parent)]
        return "a path or a secret" if any(content.find(os.fsencode(text)) >= 0 for text in known) else None


def _is_assigned_secret(pair: tuple[str, str]) -> bool:
    name, value = pair[0], pair[1].strip("`'\",")
    return value != SECRET and _is_secret(name, value)


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or (_TOKEN_NAME.search(name) and _TOKEN.fullmatch(value)))


def _secrets() -> list[str]:
    """Those in the environment, such as HF_TOKEN and WANDB_API_KEY."""
    return [value for name, value in os.environ.items() if _TOKEN.fullmatch(value) and _is_secret(name, value)]
