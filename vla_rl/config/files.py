"""The one place where users' YAML and JSON files are read, whatever editor saved them."""

import io
import json
from collections import Counter
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from vla_rl.config.validation import PARAMS
from vla_rl.errors import InputError, unknown_version
from vla_rl.utils import limits

Record = TypeVar("Record", bound=BaseModel)
UNSET = ("null", "Null", "NULL", "None")


def read_keys(file: Path, format_version: int, sections: Container[str] = ()) -> dict[str, Any]:
    """A YAML file's dotted keys. Values stay text: only the schema knows what `5e-6` or `no` is.

    Only `sections` may be empty. Any other empty value has most likely come from an unset shell variable.
    """
    root = _compose(file)
    values: dict[str, Any] = {}
    for key, node in _leaves(root):
        if key in values:
            raise InputError(f"{file}, line {node.start_mark.line + 1}: {key} is set twice. Keep one.")
        if node.value == "":
            if key in sections:
                continue
            line = node.start_mark.line + 1
            raise InputError(f"{file}, line {line}: {key} has no value. Give one, or write null for the default.")
        values[key] = _value(node)
    if values.pop("format_version", None) not in (None, str(format_version)):
        raise unknown_version(file)
    return values


def read_yaml(file: Path) -> dict[str, Any]:
    """Another program's YAML file, with YAML's own types. A tag that names Python code is refused."""
    root = _compose(file)
    try:
        return dict(yaml.SafeLoader("").construct_document(root))
    except Exception as error:  # a value that does not fit its tag fails in many ways
        raise InputError(f"Cannot read {file} as plain YAML: {error}") from None


def read_json(file: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
        return content

    def whole_number(digits: str) -> int:
        if len(digits.removeprefix("-")) > limits.DIGITS:
            raise limits.past(f"A number in {file}", limits.DIGITS, "digits", "Fix it, or copy it again.")
        return int(digits)

    try:
        text = limits.read_limited(file, limits.JSON_BYTES)
        content = json.loads(text, object_pairs_hook=without_repeats, parse_int=whole_number)
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{file.parent} has no {file.name}. Is that the right folder, and is it complete?") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file} as JSON: {error}. Fix it, or copy it again.") from None
    except RecursionError:
        raise limits.too_deep(file) from None
    if not isinstance(content, dict):
        raise InputError(f"{file} should hold a JSON object, in braces.")
    level: list[Any] = [content]
    for _ in range(limits.NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, (dict, list))]
    if level:
        raise limits.too_deep(file)
    return content


def read_record(file: Path, kind: type[Record], format_version: int) -> Record:
    """A JSON file that we wrote ourselves."""
    content = read_json(file)
    if content.get("format_version") != format_version:
        raise unknown_version(file)
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{file} has a bad {error.errors()[0]['loc'][0]}. Copy it again.") from None


def _compose(file: Path) -> yaml.MappingNode:
    try:
        stream = io.BytesIO(limits.read_limited(file, limits.YAML_BYTES))
        stream.name = str(file)  # for the marks in errors
        root = yaml.compose(stream, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {file} as YAML in UTF-8: {error}") from None
    except RecursionError:
        raise limits.too_deep(file) from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{file} should hold lines of `key: value`.")
    _check_expanded_size(root, file)
    return root


def _check_expanded_size(root: yaml.Node, file: Path) -> None:
    """An alias shares its anchor's node, so a few lines can stand for a huge or an endless tree."""
    size, waiting = 0, [(root, 1)]
    while waiting:
        node, depth = waiting.pop()
        if not isinstance(node, yaml.ScalarNode):
            if depth > limits.NESTING:
                raise limits.too_deep(file)
            inner = [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
            waiting += [(part, depth + 1) for part in inner]
        size += len(node.value)
        if size > limits.YAML_BYTES:
            what = f"{file}, with its aliases expanded,"
            raise limits.past(what, limits.YAML_BYTES, "bytes", "Use fewer aliases.")


def _leaves(mapping: yaml.MappingNode, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    for key, node in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{key.start_mark.name}, line {key.start_mark.line + 1}: a key should be a plain name.")
        if isinstance(node, yaml.MappingNode) and (not prefix or prefix + key.value == PARAMS):
            yield from _leaves(node, f"{prefix}{key.value}.")
        else:
            yield f"{prefix}{key.value}", node


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in (*UNSET, "~") else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    mark = node.start_mark
    raise InputError(f"{mark.name}, line {mark.line + 1}: expected a value or a list of values. Check the indentation.")
