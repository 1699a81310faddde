"""Published protocols: the settings that one implies, and which of them a result was scored under."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.mixing import combine
from vla_rl.config.model import ModelSettings, installed_kinds, kind_class
from vla_rl.config.recipe import changed, dotted, given_keys
from vla_rl.config.roles import Role, declared_roles, role_of
from vla_rl.config.schema import Config
from vla_rl.errors import InputError, unknown
from vla_rl.protocols import simulator
from vla_rl.protocols.sample import stratified_sample
from vla_rl.protocols.suite_code import suite_digest
from vla_rl.storage.digests import digest_of, digest_path
from vla_rl.suite import Suite, open_suite
from vla_rl.utils.text import spell_briefly

CUSTOM, DEFAULT = "custom", "default"  # the latter is the name in a suite that has no published scores
CONTENT = "content"  # in a result's protocol: `Suite.content`


class Protocol(NamedTuple):
    name: str  # a published one's, or CUSTOM
    departures: list[str]  # how a custom one differs from the nearest published one

    @property
    def warning(self) -> str:
        return f"A custom protocol, not comparable with published scores: {'; '.join(self.departures)}."


def choose_protocol(
    config: Config, suite: Suite, checkpoint: Checkpoint | None, demos_robot: str | None = None
) -> dict[str, Any]:
    """Values for the keys that `config` leaves unset. A dry run may lack the checkpoint.

    A simulator's setting that the checkpoint was trained with overrides the protocol's, unless the user names one.
    The policy's robot overrides every protocol's.
    """
    each = [_choose_for(suite.config_of(member, config), member, checkpoint, demos_robot) for member in suite.members]
    return each[0] if len(each) == 1 else _combined(suite, each)


def _combined(mix: Suite, each: list[dict[str, Any]]) -> dict[str, Any]:
    """The members of a mix keep their own protocols and `env` keys. On any other key, they have to agree."""
    names = [chosen.pop("eval.protocol") for chosen in each]
    combined = {"eval.protocol": ",".join(names) if len(set(names)) > 1 else names[0]}
    for key, value in (item for chosen in each for item in chosen.items() if not item[0].startswith("env.")):
        if combined.setdefault(key, value) != value:
            raise InputError(
                f"The protocols of {mix.settings.suite} have both {key}={spell_briefly(combined[key])} and "
                f"{spell_briefly(value)}. Set that key, or run one job for each suite."
            )
    env = [{key.removeprefix("env."): v for key, v in chosen.items() if key.startswith("env.")} for chosen in each]
    return combined | {f"env.{key}": v for key, v in combine([m.settings for m in mix.members], env).items()}


def _choose_for(config: Config, suite: Suite, checkpoint: Checkpoint | None, demos_robot: str | None) -> dict[str, Any]:
    published, named = suite.protocols(), config.eval.protocol
    if named and named not in published:
        raise unknown(f"eval.protocol for {config.env.suite}:", named, published)
    inherited = checkpoint.protocol if checkpoint else protocol_of(config.model)
    name = named or suite.protocol_of_family(inherited)
    scoring, trained_with = _scoring_keys(config), checkpoint.trained_with() if checkpoint else {}
    recorded = {key: value for key, value in trained_with.items() if key in scoring}
    suggested = recorded | published[name] if named else published[name] | recorded
    suggested |= known_robot(config, suite, checkpoint, demos_robot)
    if config.train.protocol != "held_out":
        suggested |= {"eval.held_out": False} | dict(suite.training_protocol)
    given = given_keys(config)
    chosen = suite.choose_settings({key: value for key, value in suggested.items() if key not in given})
    return chosen | {"eval.protocol": name, "env.max_steps": open_suite(_changed(config, chosen).env).max_steps}


def protocol_of(model: ModelSettings) -> str | None:
    """That of a checkpoint that is not on this machine, as far as its name and the user's keys show."""
    if model.path or model.model_extra:
        for kind in [kind_class(model.kind)] if model.kind else (kind for _, kind in installed_kinds()):
            if preset := kind.preset_of(model):
                return kind.preset_protocols.get(preset)
    return None


def known_robot(config: Config, suite: Suite, checkpoint: Checkpoint | None, demos_robot: str | None) -> dict[str, Any]:
    """Those of the suite's `robot_keys` that the user, the demonstrations or the checkpoint state."""
    protocol, saved = (
        (checkpoint.protocol, checkpoint.trained_with()) if checkpoint else (protocol_of(config.model), {})
    )
    return {key: v for one in suite.members for key, v in one.robot_of_policy(protocol, saved, demos_robot).items()}


def keys_left_to_checkpoint(config: Config, suite: Suite) -> set[str]:
    """The unset keys that a checkpoint which is not on this machine could still decide, by its record or its preset."""
    return set().union(*(_left_by(suite.config_of(member, config), member) for member in suite.members))


def _left_by(config: Config, suite: Suite) -> set[str]:
    published = suite.protocols()
    if len(published) == 1 or protocol_of(config.model):
        return set()
    if named := config.eval.protocol:
        return set(suite.robot_keys) - suite.robot_of_policy(named, {}, None).keys() - given_keys(config)
    return {"eval.protocol", "env.max_steps", *suite.robot_keys}.union(*published.values()) - given_keys(config)


def describe_protocol(config: Config, suite: Suite) -> dict[str, Any]:
    """The first keys of a result's `protocol`."""
    source, content = suite_digest(suite), suite.content()
    settings, scoring = dotted(config), _scoring_keys(config)
    return {
        **name_protocol(config, suite)._asdict(),
        "suite": config.env.suite,
        **({"source_sha256": source} if source else {}),
        **({CONTENT: content} if content else {}),
        "settings": {key: settings[key] for key in scoring} | _digests(config, scoring),  # files count by content
    }


def file_digests(config: Config) -> dict[str, str]:
    """Of the files and folders that `env` keys name, where those affect a score or what is learnt."""
    return _digests(config, [key for key, role in _env_roles(config).items() if role.effect in ("scoring", "learning")])


def name_protocol(config: Config, suite: Suite) -> Protocol:
    """`config` has every default filled in."""
    return nearest_protocol(config, suite, simulator.departures(config, suite))


def nearest_protocol(config: Config, suite: Suite, other_departures: list[str]) -> Protocol:
    """By the settings alone. Of several protocols that fit, the one that `config` asked for is named."""
    own = ((member, suite.config_of(member, config)) for member in suite.members)
    nearest = [_nearest(its_config, member) for member, its_config in own if its_config.eval.tasks != []]
    departures = [departure for protocol in nearest for departure in protocol.departures]
    if len(tasks := suite.select_tasks(config.eval.tasks)) < len(suite.tasks):
        size = config.eval.sample
        if not size or tasks != stratified_sample(suite, range(len(suite.tasks)), size):
            departures.append(f"eval.tasks={spell_briefly(tasks)}")
        departures += [f"eval.sample={size}"] if size else []
    departures += other_departures
    names = list(dict.fromkeys(protocol.name for protocol in nearest))
    if names != [DEFAULT] and suite.actor_gpu_gib and "cpu" in (config.device, config.ray.env_nodes):
        departures.append("rendered on the CPU")
    return Protocol(CUSTOM if departures else ",".join(names), list(dict.fromkeys(departures)))


def _nearest(config: Config, suite: Suite) -> Protocol:
    found = {name: _departures(config, suite, keys) for name, keys in suite.protocols().items()}
    nearest = min(found, key=lambda name: (len(found[name]), name != config.eval.protocol))
    return Protocol(nearest, found[nearest])


def _departures(config: Config, suite: Suite, protocol: dict[str, Any]) -> list[str]:
    fields, scoring = type(config.env).model_fields, _scoring_keys(config)
    optional = [key for key in scoring if not fields[key.removeprefix("env.")].is_required()]
    published = _changed(config, dict.fromkeys(optional) | protocol)  # None stands for the default
    shown = dotted(config) | {"env.max_steps": suite.max_steps}
    ours = shown | _digests(config, scoring)
    theirs = dotted(published) | _digests(published, scoring) | {"env.max_steps": open_suite(published.env).max_steps}
    differing = [key for key in dict.fromkeys([*optional, *protocol]) if ours[key] != theirs[key]]
    return [f"{key}={spell_briefly(shown[key])}" for key in differing]


def _changed(config: Config, values: dict[str, Any]) -> Config:
    """Without the lists of tasks, which are empty for a member of a mix that the job does not use."""
    return changed(config, values | dict.fromkeys(("train.tasks", "eval.tasks")))


def _digests(config: Config, keys: list[str]) -> dict[str, str]:
    found = {}
    for key, value in config.env.model_dump(include={key.removeprefix("env.") for key in keys}).items():
        if isinstance(value, Path):
            found[f"env.{key}"] = digest_path(value)
        elif (by_content := _by_content(value)) != value:
            found[f"env.{key}"] = digest_of(json.dumps(to_jsonable_python(by_content)).encode())
    return found


def _by_content(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _by_content(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_by_content, value))
    return digest_path(value) if isinstance(value, Path) else value


def _env_roles(config: Config) -> dict[str, Role]:
    declared = declared_roles(type(config))
    return {f"env.{key}": role_of(f"env.{key}", declared) for key in type(config.env).model_fields if key != "suite"}


def _scoring_keys(config: Config) -> list[str]:
    roles, settings = _env_roles(config), dotted(config)
    return [key for key, role in roles.items() if role.effect == "scoring" and role.is_read("eval", settings)]
