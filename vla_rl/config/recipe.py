"""Builds a `Config` from a recipe and overrides, and writes one as a recipe."""

import difflib
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml

from vla_rl.config import plugins
from vla_rl.config.files import UNSET, read_json, read_keys
from vla_rl.config.mixing import env_type, with_env
from vla_rl.config.model import check_own_keys, kind_class, validate_typed, validate_untyped
from vla_rl.config.roles import declared_roles
from vla_rl.config.schema import Config, ResolvedConfig
from vla_rl.config.validation import PARAMS, Settings, expand_home, keys
from vla_rl.errors import InputError, unknown
from vla_rl.utils import limits

Value = str | list[str] | None  # as a file or a command line gives it. None is the default
Overrides = dict[str, Value]
FORMAT_VERSION = 1
_BUILT_IN = Path(__file__).parent.parent / "recipes"
HARDWARE = ("1x24gb", "8x32gb", "8x80gb")  # each goes on top of another recipe, as RECIPE+NAME
_SECTIONS = {key.partition(".")[0] for key, _ in keys(Config) if "." in key} | {PARAMS}
_WITH_PPO = "with_ppo"  # in a built-in recipe: the one that +ppo adds to it, if that is not ppo.yaml
_FOR_KINDS = "for_kinds"  # in such an addition: the kinds of model that it suits, if not all
_CHOOSE_GRPO = [("algorithm.name", "grpo"), ("algorithm.advantage", "grpo"), ("algorithm.advantage", "rloo")]
_LORA_LEARNING_RATES = {"train": 1e-4, "sft": 5e-4}  # RLinf's for GRPO, and OpenVLA's for fine-tuning


def named_recipes(suite: str) -> dict[str, dict[str, Any]]:
    """An installed suite's recipes, whose names all start with the suite's own."""
    return {name: _settings_of(values) for name, values in _recipes_of(suite).items()}


def _settings_of(recipe: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in recipe.items() if key not in (_WITH_PPO, _FOR_KINDS)}


def _recipes_of(suite: str) -> dict[str, dict[str, Any]]:
    longer = tuple(name for name in plugins.names("suite") if name.startswith(f"{suite}_"))
    variants = sorted(file.stem for file in _BUILT_IN.glob(f"{suite}_*.yaml") if not file.stem.startswith(longer))
    files = {name: _built_in(name) for name in (suite, *variants)} if (_BUILT_IN / f"{suite}.yaml").exists() else {}
    recipes = files or plugins.load_class("suite", suite).recipes(suite)
    return {name: {"env.suite": suite} | _with_base(own) for name, own in recipes.items() if "env.suite" not in own}


def mixed_recipes() -> dict[str, dict[str, Any]]:
    """The built-in recipes that state their own suites."""
    recipes = {file.stem: _built_in(file.stem) for file in sorted(_BUILT_IN.glob("*.yaml"))}
    return {name: values for name, values in recipes.items() if "env.suite" in values}


def load_config(recipe: str, overrides: Sequence[str] | Overrides = ()) -> Config:
    overridden: Overrides = overrides if isinstance(overrides, dict) else {**parse_overrides(overrides)}
    built_in, typed = _read(recipe.removesuffix("\r"), Path(), overridden.get("model.kind"))
    if "model.path" in overridden and isinstance(typed.get("sft.from_scratch"), _Saved):
        del typed["sft.from_scratch"]
    if overridden.get("train.protocol") not in (None, typed.get("train.protocol") or "held_out"):
        typed = _without_training_protocol(typed, (built_in | typed | overridden).get("env.suite"))
    typed |= overridden
    if typed.get("model.path"):
        built_in.pop("sft.from_scratch", None)  # only the user can discard weights that they named
    elif "model.path" in built_in and _starts_without_folder(typed.get("model.kind"), built_in):
        built_in = {key: value for key, value in built_in.items() if key not in ("model.path", "model.unnorm_key")}
    has_other_suite = plugins.split_names(typed.get("env.suite") or []) not in ([], [built_in.get("env.suite")])
    if has_other_suite and built_in.get("model.unnorm_key") in plugins.names("suite"):
        del built_in["model.unnorm_key"]  # it names the data set of the recipe's own suite
    config = checked_config(_settings_of(built_in) | typed)
    _refuse_unread(overridden, config)
    config._typed, config._ppo_kinds = frozenset(typed), built_in.get(_FOR_KINDS)
    return config


def check_ppo_suits(given: Config, kind: str | None) -> None:
    """Without model.kind, +ppo chooses its settings before the checkpoint's `kind` is known."""
    if given.algorithm.has_critic and given._ppo_kinds and kind not in given._ppo_kinds:
        raise InputError(
            f"On this recipe, +ppo has settings for models of kind {' or '.join(given._ppo_kinds)}, and the checkpoint "
            f"is of kind {kind}. Add model.kind={kind}, which gives +ppo other settings (see docs/ppo.md)."
        )


def _refuse_unread(overridden: dict[str, Any], config: Config) -> None:
    """A key of the other algorithm would silently have no effect. A file may have both, since config.yaml does."""
    for key, role in declared_roles(Config).items():
        if overridden.get(key) is not None and not role.is_for(config.algorithm.name):
            fix = "Its batch is set by train.episodes and train.minibatch_chunks"
            fix = fix if config.algorithm.has_critic else "Add +ppo to the recipe, or leave the key out"
            raise InputError(f"{config.algorithm.name.upper()} does not read {key}. {fix}.")


def _starts_without_folder(kind: Any, recipe: dict[str, Any]) -> bool:
    """Whether the user names another kind than that of the recipe's checkpoint, and one that needs no files."""
    return isinstance(kind, str) and kind != recipe.get("model.kind") and not kind_class(kind).needs_folder


def _without_training_protocol(of_files: dict[str, Any], suite: Any) -> dict[str, Any]:
    """A run's config.yaml states every key that its train.protocol set. They would override a new protocol."""
    names = plugins.split_names(suite or [])
    of_suite = [key for name in names for key in plugins.load_class("suite", name).training_protocol]
    return {key: value for key, value in of_files.items() if key not in ("eval.held_out", *of_suite)}


def typed_keys(config: Config) -> set[str]:
    """Those that the user set, on the command line or in a file, and not a built-in recipe."""
    return given_keys(config) if config._typed is None else set(config._typed)


def lora_learning_rates(config: Config) -> dict[str, float]:
    """LoRA's defaults for the learning rates that were not given. After `changed`, every key counts as given."""
    unset = [section for section in _LORA_LEARNING_RATES if "lr" not in getattr(config, section).model_fields_set]
    return {f"{section}.lr": _LORA_LEARNING_RATES[section] for section in unset}


def parse_overrides(overrides: Sequence[str]) -> dict[str, str | None]:
    values = {}
    for override in overrides:
        key, equals, text = override.removesuffix("\r").partition("=")  # from a script that Windows saved
        if not equals:
            raise InputError(f"{override!r} is not a setting. Write key=value, with no spaces around the '='.")
        if not text.strip():
            raise InputError(f"{key}= has no value. Is a shell variable unset? For the default, write {key}=null.")
        values[key] = None if text in UNSET else text
    return values


def checked_config(values: dict[str, Any]) -> Config:
    """From a user's dotted keys. If some are a model kind's own, that kind is imported to check them."""
    return config_from(check_own_keys(_config_type(Config, values), values))


def config_from(values: dict[str, Any]) -> Config:
    """From dotted keys. It imports no model kind, so env actors and loaders can call it."""
    return validate_untyped(_config_type(Config, values), values)


def resolved_from(values: dict[str, Any]) -> ResolvedConfig:
    """Its `model` section has the class of the model's kind."""
    config_type, kind = _config_type(ResolvedConfig, values), values.get("model.kind")
    return validate_typed(config_type, values, kind) if kind else validate_untyped(config_type, values)


def _config_type(base: type[Config], values: dict[str, Any]) -> type[Config]:
    """The suite decides which keys `env` has."""
    if not isinstance(values.get("env.suite"), str | list):
        raise InputError(f"The recipe names no suite. Set env.suite to one of: {', '.join(plugins.names('suite'))}.")
    return with_env(base, env_type(values["env.suite"], values.get("env.task")))


def dotted(config: Config) -> dict[str, Any]:
    """The inverse of `config_from`, in plain values."""
    values = {}
    for name, value in config.model_dump(mode="json").items():
        values.update({f"{name}.{key}": v for key, v in value.items()} if isinstance(value, dict) else {name: value})
    params = values.pop(PARAMS)
    return values | {f"{PARAMS}.{name}": value for name, value in params.items()}


def given_keys(config: Config) -> set[str]:
    """Those that the recipe or an override set. After `changed`, that is every key with a value."""
    sections = {name: value for name, value in config if isinstance(value, Settings)}
    inner = {f"{name}.{key}" for name, section in sections.items() for key in section.model_fields_set}
    params = {f"{PARAMS}.{name}" for name in config.algorithm.params}
    return inner | params | (config.model_fields_set - sections.keys())


def changed(config: Config, values: dict[str, Any]) -> Config:
    return config_from(dotted(config) | values)


def with_given(config: Config, values: dict[str, Any], without: Collection[str] = ()) -> Config:
    """Unlike `changed`, this leaves unset keys for planning to fill in. The keys `without` become unset too."""
    kept = given_keys(config).difference(without)
    new = config_from({key: value for key, value in dotted(config).items() if key in kept} | values)
    new._typed, new._ppo_kinds = frozenset(typed_keys(config) & kept), config._ppo_kinds
    return new


def resolve(config: Config, values: dict[str, Any]) -> ResolvedConfig:
    """`values` must give each key that a resolved config requires, and that `config` leaves unset."""
    return resolved_from(dotted(config) | values)


def to_yaml(config: Config) -> str:
    tree = {"format_version": FORMAT_VERSION, **config.model_dump(mode="json")}
    return yaml.safe_dump(tree, sort_keys=False)  # in ASCII, so that it reads back from a terminal of any locale


def _built_in(name: str) -> dict[str, Any]:
    return _with_base(read_keys(_BUILT_IN / f"{name}.yaml", FORMAT_VERSION))


def _with_base(values: dict[str, Any]) -> dict[str, Any]:
    return _built_in(str(values.pop("base"))) | values if "base" in values else values


def _with_ppo(built_in: dict[str, Any], kind: Value) -> dict[str, Any]:
    """The recipe's own PPO settings, unless the user names a kind of model that they are not for."""
    ppo = _built_in(built_in.get(_WITH_PPO, "ppo"))
    if kind is None or kind in ppo.get(_FOR_KINDS, [kind]):
        return built_in | ppo
    if kind == "flow":
        return _built_in("flow_grpo") | built_in | _built_in("ppo_flow")
    return built_in | _built_in("ppo")


def _read(
    recipe: str, folder: Path, kind: Value, derived: tuple[Path, ...] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A recipe's dotted keys, with those of its `base`: the built-in ones, and those from the user's files.

    `kind` is the model.kind that the user sets on top of it, if any.
    """
    if recipe.lower().endswith("+ppo"):
        built_in, typed = _read(recipe[: -len("+ppo")], folder, kind, derived)
        # The user's own file keeps its settings, except for those that choose the algorithm.
        own = {key: value for key, value in typed.items() if (key, value) not in _CHOOSE_GRPO}
        return _with_ppo(built_in, kind or own.get("model.kind")), own
    if recipe.lower() == "ppo":
        raise InputError("ppo names no suite. Add it to a recipe, as in tabletop+ppo.")
    if added := re.fullmatch(r"(?:((?:[^+]*|.*/[^+]*)(?:\+ppo)?)\+)?(\d+x\d+gb)", recipe, re.IGNORECASE):
        under, hardware = added[1], added[2].lower()
        if under and hardware not in HARDWARE:
            raise unknown("recipe for GPUs", hardware, HARDWARE)
        if under:
            (built_in, typed), on_top = _read(under, folder, kind, derived), _built_in(hardware)
            return built_in | on_top, {key: value for key, value in typed.items() if key not in on_top}
        if hardware in HARDWARE:
            raise InputError(f"{hardware} names no suite. Add it to a recipe, as in libero_spatial+{hardware}.")
    for suite in plugins.names("suite"):
        if recipe.startswith(suite) and recipe in (recipes := _recipes_of(suite)):
            return recipes[recipe], {}
    if recipe.isidentifier() and recipe in (recipes := mixed_recipes()):
        return recipes[recipe], {}
    if plugins.in_file(recipe):
        return {}, {"env.suite": str(folder / expand_home(recipe))}
    try:
        file = (folder / expand_home(recipe)).resolve()
        found = file.exists() and not file.is_dir()
    except (OSError, ValueError, RuntimeError) as error:  # too long a name, a null byte, a loop of symbolic links
        raise InputError(f"Cannot open the recipe {recipe[:200]!r}: {str(error)[:200]}") from None
    if not found:
        raise _no_such_recipe(recipe, file)
    if file in derived:
        raise InputError(f"{file} is its own base. Remove one of the `base:` lines.")
    if len(derived) > limits.BASE_RECIPES:
        raise limits.past(f"The chain of bases under {derived[0]}", limits.BASE_RECIPES, "files", "Merge some of them.")
    values = read_keys(file, FORMAT_VERSION, _SECTIONS)
    if file.name == "config.yaml" and (record := file.with_name("run.json")).is_file():
        values = _of_a_run(values, read_json(record), file.parent)
    base, kind = values.pop("base", None), kind or values.get("model.kind")
    built_in, typed = ({}, {}) if base is None else _read(str(base), file.parent, kind, (*derived, file))
    return built_in, typed | values


class _Saved(str):
    """A value that a run saved, and that its user may never have typed."""


def _of_a_run(values: dict[str, Any], record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A run's own config.yaml means the folder that it is in now, unless its output_dir has been edited."""
    settings, saved = record.get("settings"), str(values.get("output_dir"))
    recorded = settings.get("output_dir") if isinstance(settings, dict) else None
    if saved == recorded or (recorded is None and re.search(r"/runs/[^/]+-\d{8}-\d{6}(-\d+)?$", saved)):
        values["output_dir"] = str(folder)
    if values.get("sft.from_scratch") == "true":
        values["sft.from_scratch"] = _Saved("true") if record.get("command") == "sft" else None
    return values


def _no_such_recipe(recipe: str, file: Path) -> InputError:
    if file.suffix in (".yaml", ".yml") or file.is_dir():
        return InputError(f"There is no recipe file at {file}. Give a YAML file, or a name from `vla-rl list`.")
    known = [name for suite in plugins.names("suite") for name in named_recipes(suite)]
    nearest = difflib.get_close_matches(recipe, [*known, *mixed_recipes()], n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown recipe {recipe!r}.{hint} `vla-rl list` shows them all.")
