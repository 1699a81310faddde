"""Which settings and platform a checkpoint runs with. Nothing that changes a score is guessed.

The order is: the user's keys, the checkpoint's record, what its files show, and its preset.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, NamedTuple

from vla_rl.checkpoints.locating import Location
from vla_rl.checkpoints.presets import PRESETS, ROBOTS, family_of, robot_of
from vla_rl.config import plugins
from vla_rl.config.model import ModelSettings
from vla_rl.config.validation import validate
from vla_rl.errors import InputError
from vla_rl.platforms import (
    ALOHA,
    ALOHA_6,
    ALOHA_8,
    ALOHA_12,
    RobotPlatform,
    default_platform,
    find_platform,
    read_platform,
)
from vla_rl.storage.record import LORA, PLATFORM, Record

if TYPE_CHECKING:
    from vla_rl.checkpoint import Checkpoint

_ALOHAS = (ALOHA, ALOHA_12, ALOHA_8, ALOHA_6)
_DECODING = ("attention", "head", "stop_token")
# For weights that are yet to be trained, and as the example in an error.
_USUAL = {"kind": "openvla_oft", "attention": "bidirectional", "stop_token": True, "num_images": 1}
_CHOICES = {
    "kind": "openvla_oft gives a chunk in one pass, and openvla one token after another",
    "attention": "bidirectional with OpenVLA-OFT's fork of transformers, and causal with the stock library",
    "stop_token": "false if RLinf's own implementation trained it, and otherwise true",
    "num_images": "the number of cameras that it reads",
}


class Evidence(NamedTuple):
    """What a checkpoint's files show."""

    settings: dict[str, Any]
    adapter_base: str | None = None  # if the files are an unmerged adapter, and not whole weights
    has_unused_adapter: bool = False  # beside whole weights, which may or may not include it


class Dataset(NamedTuple):
    """The one whose statistics scale a checkpoint's actions."""

    name: str
    action_size: int


class Resolved(NamedTuple):
    settings: ModelSettings
    platform: RobotPlatform
    preset: str | None  # for the protocol, and for the checkpoints that are trained from this one


class MissingSettings(InputError):
    def in_python(self) -> InputError:
        """With the keys spelt as arguments of `load_policy`."""

        def argument(key: re.Match[str]) -> str:
            value = {"true": "True", "false": "False"}.get(key[2], key[2] if key[2].isdecimal() else f'"{key[2]}"')
            return f"{key[1]}={value}{',' * bool(key[3])}"

        return InputError(re.sub(r"(?<= )model\.(\w+)=([\w.]*\w)(?=( model\.)?)", argument, str(self)))


def check_kind(kind: str | None) -> None:
    if kind and not plugins.in_file(kind) and kind not in (built := plugins.names("model kind")):
        raise InputError(f"Models of kind {kind!r} are not built yet. model.kind can be: {', '.join(built)}.")


def resolve(
    given: ModelSettings, location: Location, robot: RobotPlatform | None, download: bool, from_scratch: bool
) -> Resolved:
    record, path = Record.read(location.folder), location.path
    family = family_of(given.model_copy(update={"path": path}), record.preset)
    preset = None if given.preset == "none" else family
    stated = given.model_dump(exclude_none=True) | {"path": path}
    values = _recorded(given, record, path) | stated
    kind_before = record.settings.get("kind") or (PRESETS[preset].settings["kind"] if preset else None)
    check_kind(name := values.get("kind", kind_before))
    kind: type[Checkpoint] = plugins.load("model kind", name or "openvla_oft")
    known = validate(ModelSettings, values)
    evidence = Evidence({}) if record.base else kind.read_evidence(location, known, download)

    file = location.folder / PLATFORM
    saved = read_platform(file) if file.exists() else None
    platform = _stated_platform(given, saved)
    candidates: list[RobotPlatform] = []
    if platform is None and robot:
        chunk_matters = kind.required and "chunk_length" not in kind.platform_as_published
        is_open = robot == ALOHA and chunk_matters and not (given.preset or preset or given.adapt or from_scratch)
        platform, candidates = (None, list(_ALOHAS)) if is_open else (robot, [])
    elif platform is None and saved:  # under model.adapt
        platform = saved
    elif platform is None:
        platform, candidates = _platform_of_dataset(kind.read_dataset(location, known), preset)
    likely = platform or next(iter(candidates), None)

    published = PRESETS[preset].settings_on(likely) if preset else {}
    if given.preset and given.preset != record.preset:
        _check_against_record(given, published, record, path)
    if name != published.get("kind") and name in plugins.names("model kind"):
        published = {key: value for key, value in published.items() if key not in _DECODING}
    shown = evidence.settings if name in (None, evidence.settings.get("kind")) else {}
    is_stated = "head" in values or all(key in values for key in kind.required)
    if shown.get("head") == "l1" and published.get("head") == "tokens" and not is_stated:
        raise MissingSettings(
            f"{path} has an L1 head, and the checkpoints of the preset {preset} have none. "
            "If the official OpenVLA-OFT code trained it, use model.preset=oft"
        )
    if evidence.has_unused_adapter and preset == "rlinf" and not record.settings:
        raise MissingSettings(
            f"{path} has lora_adapter/ beside its weights, and RLinf's checkpoints do not say whether those include "
            f"it. To apply it on top, as RLinf's lora_path does, add model.base_path={path}\n"
            "To use the weights alone, name a copy of the folder without lora_adapter/."
        )
    robot_before = robot_of(saved) if saved else next((name for name in ROBOTS if name in path.lower()), None)
    values = published | shown | values
    if from_scratch or (given.adapt and kind_before not in (None, name)):
        values = {key: _USUAL[key] for key in kind.required} | values  # these choose how it will be trained
    missing = [key for key in kind.required if key not in values]
    if missing or platform is None:
        sure = evidence._replace(settings=shown | ({"kind": name} if name else {}))
        trained_on = ROBOTS.get(robot_before or "", likely) if preset else likely
        raise _missing(path, sure, missing, None if platform else candidates, trained_on, preset)

    settings = validate(ModelSettings, {"num_images": 1} | values | _lora_settings(given, record, evidence, path))
    if not given.adapt:
        platform = _as_trained(platform, saved, kind, preset)
    _check_fit(settings, platform, None if given.adapt else saved, robot)
    moved = robot_of(platform) != robot_before and bool(saved or (given.adapt and robot_before))
    return Resolved(settings, platform, None if moved and family != given.preset else family)


def _recorded(given: ModelSettings, record: Record, path: str) -> dict[str, Any]:
    """Those of the record's settings that still hold."""
    recorded, built = dict(record.settings), plugins.names("model kind")
    if plugins.in_file(recorded.get("kind", "")) and given.kind is None:
        raise InputError(f"{path} asks for the code in {recorded['kind']}. If you trust it, name it as model.kind.")
    if given.adapt:
        recorded.pop("use_proprio", None)
    if given.kind in built and given.kind != recorded.get("kind", given.kind):
        if given.adapt:
            return {key: value for key, value in recorded.items() if key not in _DECODING}
        if recorded["kind"] in built:
            raise InputError(
                f"model.kind={given.kind}, but {path} was trained as {recorded['kind']}. Leave model.kind out or, "
                "to fine-tune it into the other kind, set model.adapt=true."
            )
    return recorded


def _check_against_record(given: ModelSettings, published: dict[str, Any], record: Record, path: str) -> None:
    for key, value in published.items():
        if getattr(given, key) is None and (recorded := record.settings.get(key, value)) != value:
            raise MissingSettings(
                f"{path} records {key}={_spell(recorded)}, and the preset {given.preset} has {_spell(value)}. "
                f"Leave the preset out or, if the record is wrong, add model.{key}={_spell(value)}"
            )


def _stated_platform(given: ModelSettings, saved: RobotPlatform | None) -> RobotPlatform | None:
    binding = None if given.adapt else saved
    if not given.platform:
        return binding or default_platform()
    named = find_platform(given.platform)
    # A built-in name only says which robot it is. The checkpoint keeps the image steps that it was trained with.
    if binding and _is_built_in(named) and named.model_copy(update={"image_steps": binding.image_steps}) == binding:
        return binding
    return named


def _is_built_in(platform: RobotPlatform) -> bool:
    return platform in (*ROBOTS.values(), *_ALOHAS)


def _platform_of_dataset(
    dataset: Dataset | None, preset: str | None
) -> tuple[RobotPlatform | None, list[RobotPlatform]]:
    """The platform if the data set shows which it is, and the registered ones with its action size."""
    if dataset is None:
        return None, []
    if dataset.action_size == ALOHA.action_size and preset:
        return ALOHA, []
    registered = map(find_platform, plugins.names("platform"))
    fitting = [platform for platform in registered if platform.action_size == dataset.action_size]
    words = re.split(r"[^a-z]+", dataset.name.lower())
    # ALOHA's name does not tell its chunk length.
    named = [platform for platform in fitting if platform.name in words and platform != ALOHA]
    return named[0] if named else None, sorted(fitting, key=lambda platform: -platform.chunk_length)


def _as_trained(
    platform: RobotPlatform, saved: RobotPlatform | None, kind: type[Checkpoint], preset: str | None
) -> RobotPlatform:
    changes = {key: getattr(saved, key, value) for key, value in kind.platform_as_published.items()}
    if preset and not saved and _is_built_in(platform):
        changes["image_steps"] = PRESETS[preset].image_steps.get(str(robot_of(platform)), platform.image_steps)
    return platform.model_copy(update=changes)


def _check_fit(
    settings: ModelSettings, platform: RobotPlatform, saved: RobotPlatform | None, robot: RobotPlatform | None
) -> None:
    misfit = f"The checkpoint {settings.path} does not fit this robot: it was trained"
    if robot and (reason := platform.misfit(robot)):
        raise InputError(
            f"{misfit} for {platform.name!r}, and {reason}. Choose another model.path, or set model.adapt=true."
        )
    for key in ("action_size", "chunk_length", "proprio_size", "bounds") if saved else ():
        if getattr(platform, key) != getattr(saved, key):
            raise InputError(
                f"{misfit} with {key}={getattr(saved, key)}, and the {platform.name!r} platform has "
                f"{getattr(platform, key)}. To run it as it is, leave model.platform out. To fine-tune it for "
                "this platform, set model.adapt=true."
            )
    if (settings.num_images or 1) > len(platform.cameras):
        raise InputError(
            f"model.num_images={settings.num_images}, but the {platform.name!r} platform has only these cameras: "
            f"{', '.join(platform.cameras)}. Set it to {len(platform.cameras)} or fewer."
        )


def _lora_settings(given: ModelSettings, record: Record, evidence: Evidence, path: str) -> dict[str, Any]:
    if record.base:
        own = record.settings
        if changed := [key for key in LORA if getattr(given, key) not in (None, own[key])] + ["adapt"] * given.adapt:
            raise InputError(
                f"{path} is a LoRA adapter of rank {own['lora_rank']} and alpha {own['lora_alpha']:g}, and goes "
                f"on as it is. Leave model.{changed[0]} out, or first merge the adapter with `vla-rl export`."
            )
        return {}
    if given.base_path and not evidence.adapter_base:
        raise InputError(f"model.base_path is for a LoRA checkpoint, and {path} is none. Set model.path alone.")
    if given.lora_rank and evidence.adapter_base:
        raise InputError(
            f"{path} is an unmerged LoRA adapter, and a new adapter needs whole weights under it. "
            "Merge it with `vla-rl export`, and start from the export."
        )
    if given.lora_alpha and given.lora_rank is None:
        raise InputError("model.lora_alpha has no effect without model.lora_rank. Set both, or neither.")
    rank = given.lora_rank or None
    return {"lora_rank": rank, "lora_alpha": rank and (given.lora_alpha or rank)}


def _missing(
    path: str,
    evidence: Evidence,
    keys: list[str],
    platforms: list[RobotPlatform] | None,
    likely: RobotPlatform | None,
    family: str | None,
) -> MissingSettings:
    """`platforms` are those to choose from, or None if the platform is known."""
    families = {
        name: preset
        for name, preset in PRESETS.items()
        if all(preset.settings.get(key, value) == value for key, value in evidence.settings.items())
    }
    nearest = families.get(family or "") or next(iter(families.values()), None)
    usual = _USUAL | (nearest.settings_on(likely) if nearest else {})
    example, notes = {key: usual[key] for key in keys}, [f"{key}: {_CHOICES[key]}." for key in keys]
    if platforms is not None:
        example["platform"] = platforms[0].name if platforms else "robot.yaml"
        listed = "".join(f"{platform.name} (chunks of {platform.chunk_length}), " for platform in platforms)
        notes.append(f"platform: {listed}{'or ' * bool(listed)}a file for your own robot (docs/new-robot.md).")
    what = f", an unmerged LoRA adapter of {evidence.adapter_base}," if evidence.adapter_base else ""
    lines = [
        f"{path}{what} does not record its {', '.join(example)}. A wrong value would lower the score with no error.",
        "Add this line, with the values that it was trained with:",
        "  " + " ".join(f"model.{key}={_spell(value)}" for key, value in example.items()),
        *(f"    {note}" for note in notes),
    ]
    if not family and families and (keys or ALOHA in (platforms or ())):
        lines.append("Or, if it comes from a published family and kept that family's settings, add its preset:")
        lines += [f"  model.preset={name}  ({preset.title})" for name, preset in families.items()]
    return MissingSettings("\n".join(lines))


def _spell(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
