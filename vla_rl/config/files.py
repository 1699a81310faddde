"""The one place where users' YAML and JSON files are read, however an editor saved them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from vla_rl.errors import InputError

UNSET = ("", "null", "Null", "NULL", "None")


def read_keys(file: Path, format_version: int) -> dict[str, Any]:
    """A YAML file's dotted keys. Values stay text: only the schema knows what `5e-6` or `no` is."""
    try:
        with file.open("rb") as stream:
            root = yaml.compose(stream, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {file} as YAML in UTF-8: {error}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{file} should hold lines of `key: value`.")
    values: dict[str, Any] = {}
    for key, node in _leaves(root):
        if key in values:
            raise InputError(f"{file}, line {node.start_mark.line + 1}: {key} is set twice. Keep one.")
        values[key] = _value(node)
    if values.pop("format_version", None) not in (None, str(format_version)):
        raise InputError(f"{file} has a format_version that this release does not know. Upgrade vla-rl.")
    return values


def read_json(file: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise ValueError(f"the key {max(keys, key=keys.count)!r} is there twice")
        return dict(pairs)

    try:
        content = json.loads(file.read_bytes(), object_pairs_hook=without_repeats)
    except FileNotFoundError:
        raise InputError(f"{file.parent} has no {file.name}. Is that the right folder, and is it whole?") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file} as JSON: {error}. Mend it, or copy it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} should hold a JSON object, in braces.")
    return content


def write_whole(file: Path, text: str) -> None:
    """A reader finds the old content or the new, and never a part."""
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(file)


def _leaves(mapping: yaml.MappingNode, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    for key, node in mapping.value:
        if isinstance(node, yaml.MappingNode) and not prefix:
            yield from _leaves(node, f"{key.value}.")
        else:
            yield f"{prefix}{key.value}", node


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in (*UNSET, "~") else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    mark = node.start_mark
    raise InputError(f"{mark.name}, line {mark.line + 1}: expected a value or a list of values. Check the indentation.")
