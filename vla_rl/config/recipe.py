"""Recipes and overrides in, a `Config` out; and back to a recipe."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import create_model

from vla_rl import plugins
from vla_rl.config.schema import Config
from vla_rl.config.validation import validate
from vla_rl.errors import InputError, unknown

FORMAT_VERSION = 1
_BUILT_IN = Path(__file__).parent.parent / "recipes"
_UNSET = ("", "null", "Null", "NULL", "None")


def built_in_recipes() -> list[str]:
    return sorted(file.stem for file in _BUILT_IN.glob("*.yaml"))


def load_config(recipe: str, overrides: Sequence[str] = ()) -> Config:
    values = _read(_find(recipe, Path()))
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is not a setting. Write key=value, with no spaces around the '='.")
        values[key] = None if text in _UNSET else text
    return config_from(values)


def config_from(values: dict[str, Any]) -> Config:
    """Builds a config from dotted keys. The suite decides which keys `env` has."""
    if not isinstance(values.get("env.suite"), str):
        raise InputError(f"The recipe names no suite. Set env.suite to one of: {', '.join(plugins.names('suite'))}.")
    suite = plugins.load("suite", values["env.suite"])
    return validate(create_model("Config", __base__=Config, env=suite.settings_type), values)


def dotted(config: Config) -> dict[str, Any]:
    """The inverse of `config_from`, in plain values."""
    values = {}
    for name, value in config.model_dump(mode="json").items():
        values.update({f"{name}.{key}": v for key, v in value.items()} if isinstance(value, dict) else {name: value})
    return values


def to_yaml(config: Config) -> str:
    tree = {"format_version": FORMAT_VERSION, **config.model_dump(mode="json")}
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def _find(recipe: str, folder: Path) -> Path:
    if recipe in built_in_recipes():
        return _BUILT_IN / f"{recipe}.yaml"
    file = folder / Path(recipe).expanduser()
    if file.is_file():
        return file.resolve()
    if file.suffix in (".yaml", ".yml") or file.is_dir():
        raise InputError(f"There is no recipe file at {file}. Give a YAML file or: {', '.join(built_in_recipes())}.")
    raise unknown("recipe", recipe, built_in_recipes())


def _read(file: Path, derived: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A recipe's dotted keys, over those of its `base`. Values stay text: only the schema knows what `5e-6` is."""
    if file in derived:
        raise InputError(f"{file} is its own base. Remove one of the `base:` lines.")
    try:
        with file.open("rb") as stream:
            root = yaml.compose(stream, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {file} as YAML in UTF-8: {error}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{file} is not a recipe. It should hold lines of `key: value`, such as `base: tabletop`.")
    values: dict[str, Any] = {}
    for key, node in _leaves(root):
        if key in values:
            raise InputError(f"{file}, line {node.start_mark.line + 1}: {key} is set twice. Keep one.")
        values[key] = _value(node)
    if values.pop("format_version", None) not in (None, str(FORMAT_VERSION)):
        raise InputError(f"{file} has a format_version that this release does not know. Upgrade vla-rl.")
    base = values.pop("base", None)
    return values if base is None else _read(_find(str(base), file.parent), (*derived, file)) | values


def _leaves(mapping: yaml.MappingNode, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    for key, node in mapping.value:
        if isinstance(node, yaml.MappingNode) and not prefix:
            yield from _leaves(node, f"{key.value}.")
        else:
            yield f"{prefix}{key.value}", node


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in (*_UNSET, "~") else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    mark = node.start_mark
    raise InputError(f"{mark.name}, line {mark.line + 1}: expected a value or a list of values. Check the indentation.")
