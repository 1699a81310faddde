"""The settings and platform that a checkpoint's files and its preset show, and the error that asks for the rest."""

import re
from typing import Any, NamedTuple

from vla_rl.checkpoint import STATISTICS, Inferred, Known, choose_key
from vla_rl.config import plugins
from vla_rl.config.model import kind_class
from vla_rl.errors import InputError, MissingSettings
from vla_rl.normalization import key_of_suite
from vla_rl.platforms import ALOHA, ALOHA_6, ALOHA_8, ALOHA_12, BUILT_IN, RobotPlatform, find_platform
from vla_rl.utils.text import spell

from .files import Files
from .presets import PRESETS, ROBOTS, family_of, robot_of
from .settings import OpenVLASettings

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


def infer(known: Known) -> Inferred:
    given, record, saved, path = known.given, known.record, known.saved_platform, known.location.path
    family = family_of(given, record.preset)
    preset = None if given.preset == "none" else family
    kind_before = record.settings.get("kind") or (PRESETS[preset].settings["kind"] if preset else None)
    name = known.values.get("kind", kind_before)
    kind = kind_class(name or "openvla_oft")
    values, recorded = known.values, dict(record.settings)
    if "attention" in recorded and "stop_token" not in recorded:  # the first release had no such key
        recorded["stop_token"] = recorded.get("kind") != "openvla"
        if not (given.adapt and name != kind_before and name in plugins.names("model kind")):
            values = {"stop_token": recorded["stop_token"]} | values
    settings = OpenVLASettings(**values)
    evidence = Evidence({}) if record.base else _read_evidence(Files(known.location, settings, known.download))
    platform, candidates = _choose_platform(known, kind, settings, preset)
    likely = platform or next(iter(candidates), None)

    published = PRESETS[preset].settings_on(likely) if preset else {}
    if given.preset and given.preset != record.preset:
        _check_against_record(given, published, recorded, path)
    if name != published.get("kind") and name in plugins.names("model kind"):
        published = {key: value for key, value in published.items() if key not in _DECODING}
    shown = evidence.settings if name in (None, evidence.settings.get("kind")) else {}
    is_stated = "head" in values or all(key in values for key in kind.required)
    if shown.get("head") == "l1" and published.get("head") == "tokens" and not is_stated:
        raise MissingSettings(
            f"{path} has an L1 head, and the checkpoints of the preset {preset} have none. "
            "If the official OpenVLA-OFT code trained it, use model.preset=oft"
        )
    if evidence.has_unused_adapter and preset == "rlinf" and not recorded:
        raise MissingSettings(
            f"{path} has lora_adapter/ beside its weights, and RLinf's checkpoints do not say whether those include "
            f"it. To apply it on top, as RLinf's lora_path does, add model.base_path={path}\n"
            "To use the weights alone, name a copy of the folder without lora_adapter/."
        )
    robot_before = robot_of(saved) if saved else next((robot for robot in ROBOTS if robot in path.lower()), None)
    values = published | shown | values
    if known.from_scratch or (given.adapt and kind_before not in (None, name)):
        values = {key: _USUAL[key] for key in kind.required} | values  # these choose how it will be trained
    missing = [key for key in kind.required if key not in values]
    if missing or platform is None:
        sure = evidence._replace(settings=shown | ({"kind": name} if name else {}))
        trained_on = ROBOTS.get(robot_before or "", likely) if preset else likely
        raise _missing(path, sure, missing, None if platform else candidates, trained_on, preset)

    if not given.adapt:
        platform = _as_trained(platform, saved, kind.platform_as_published, preset)
    is_on_new_robot = robot_of(platform) != robot_before and bool(saved or (given.adapt and robot_before))
    inherited = None if is_on_new_robot and family != given.preset else family
    return Inferred(values, platform, inherited, evidence.adapter_base)


def _read_evidence(files: Files) -> Evidence:
    """Only OpenVLA-OFT has these parts. Its official code, which appends STOP, saves L1 and FiLM in .pt files."""
    shown: dict[str, Any] = {}
    if files.has("proprio_projector") or files.has("action_head") or files.has_film():
        shown |= {"kind": "openvla_oft"}
    if files.pt_file("action_head") or files.pt_file("vision_backbone"):
        shown |= {"stop_token": True}
    if files.has("action_head"):
        shown |= {"head": "l1"}
    return Evidence(shown, files.base.path if files.adapter else None, files.has_unused_adapter)


def _choose_platform(
    known: Known, kind: Any, settings: OpenVLASettings, preset: str | None
) -> tuple[RobotPlatform | None, list[RobotPlatform]]:
    """The platform, or else None and those that the user may choose from."""
    if known.platform:
        return known.platform, []
    if robot := known.suite_platform:
        # ALOHA's checkpoints have several chunk lengths, and their files do not show which.
        is_decided = settings.preset or preset or settings.adapt or known.from_scratch
        is_open = robot == ALOHA and "chunk_length" not in kind.platform_as_published and not is_decided
        return (None, list(_ALOHAS)) if is_open else (robot, [])
    if known.saved_platform:  # under model.adapt
        return known.saved_platform, []
    dataset, action_size = _read_dataset(Files(known.location, settings), known, settings)
    if action_size == ALOHA.action_size and preset:
        return ALOHA, []
    registered = map(find_platform, plugins.names("platform"))
    fitting = [platform for platform in registered if platform.action_size == action_size]
    words = re.split(r"[^a-z]+", dataset.lower())
    named = [platform for platform in fitting if platform.name in words and platform != ALOHA]
    return named[0] if named else None, sorted(fitting, key=lambda platform: -platform.chunk_length)


def _read_dataset(files: Files, known: Known, settings: OpenVLASettings) -> tuple[str, int]:
    """The name and the action size of the data set whose statistics normalise the checkpoint's actions."""
    file = files.config_path(STATISTICS) or (settings.fallback_path or known.location.folder) / STATISTICS
    statistics = files.statistics(file)
    key = choose_key(statistics, key_of_suite(settings.unnorm_key, 0) or settings.unnorm_key, file)
    match statistics[key]:
        case {"action": {"q01": list(low)} | {"min": list(low)}}:
            return key, len(low)
    raise InputError(f"The statistics {key!r} have no list q01 or min under 'action'. Use the checkpoint's own.")


def _check_against_record(given: OpenVLASettings, published: dict[str, Any], record: dict[str, Any], path: str) -> None:
    for key, value in published.items():
        if getattr(given, key) is None and (recorded := record.get(key, value)) != value:
            raise MissingSettings(
                f"{path} records {key}={spell(recorded)}, and the preset {given.preset} has {spell(value)}. "
                f"Leave the preset out or, if the record is wrong, add model.{key}={spell(value)}"
            )


def _as_trained(
    platform: RobotPlatform, saved: RobotPlatform | None, as_published: dict[str, Any], preset: str | None
) -> RobotPlatform:
    changes = {key: getattr(saved, key, value) for key, value in as_published.items()}
    if preset and not saved and platform in BUILT_IN:
        changes["image_steps"] = PRESETS[preset].image_steps.get(str(robot_of(platform)), platform.image_steps)
    return platform.model_copy(update=changes)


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
        "  " + " ".join(f"model.{key}={spell(value)}" for key, value in example.items()),
        *(f"    {note}" for note in notes),
    ]
    if not family and families and (keys or ALOHA in (platforms or ())):
        lines.append("Or, if it comes from a published family and kept that family's settings, add its preset:")
        lines += [f"  model.preset={name}  ({preset.title})" for name, preset in families.items()]
    return MissingSettings("\n".join(lines))
