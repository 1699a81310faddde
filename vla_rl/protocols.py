"""Published protocols: the settings that one implies, and which of them a result was scored under."""

from typing import Any, NamedTuple

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.recipe import changed, dotted, given_keys
from vla_rl.config.roles import declared_roles, role_of
from vla_rl.config.schema import Config
from vla_rl.config.validation import defaults
from vla_rl.errors import unknown
from vla_rl.published import protocol_of
from vla_rl.reading.text import spell_briefly
from vla_rl.suite import Suite, open_suite

CUSTOM = "custom"


class Protocol(NamedTuple):
    name: str  # a published one's, or CUSTOM
    departures: list[str]  # of a custom one, from the published one that is nearest


def choose_protocol(config: Config, suite: Suite, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Values for the keys that `config` leaves unset. A dry run may lack the checkpoint.

    A simulator's setting that the checkpoint was trained with comes before the protocol's, unless the user names one.
    """
    published, named = suite.protocols(), config.eval.protocol
    if named and named not in published:
        raise unknown(f"eval.protocol for {config.env.suite}:", named, published)
    inherited = checkpoint.protocol if checkpoint else protocol_of(config.model)
    name = named or (inherited if inherited and inherited in published else next(iter(published)))
    scoring, trained_with = _scoring_keys(config), checkpoint.trained_with() if checkpoint else {}
    remembered = {key: value for key, value in trained_with.items() if key in scoring}
    suggested = remembered | published[name] if named else published[name] | remembered
    if config.train.protocol != "held_out":
        suggested |= {"eval.held_out": False} | suite.training_protocol(config.train.protocol)
    given = given_keys(config)
    chosen = suite.choose_settings({key: value for key, value in suggested.items() if key not in given})
    return chosen | {"eval.protocol": name, "env.max_steps": open_suite(changed(config, chosen).env).max_steps}


def suite_settings(config: Config) -> dict[str, Any]:
    """The `env` keys that affect a score, with their values."""
    settings = dotted(config)
    return {key: settings[key] for key in _scoring_keys(config)}


def name_protocol(config: Config, suite: Suite) -> Protocol:
    """`config` has every default filled in. Of several protocols that fit, the one that it asked for is named."""
    found = {name: _departures(config, suite, keys) for name, keys in suite.protocols().items()}
    nearest = min(found, key=lambda name: (len(found[name]), name != config.eval.protocol))
    departures = found[nearest] + suite.departures(config.eval.trials)
    return Protocol(CUSTOM if departures else nearest, departures)


def _departures(config: Config, suite: Suite, protocol: dict[str, Any]) -> list[str]:
    scoring = _scoring_keys(config)
    usual = {key: value for key, value in defaults(type(config)).items() if key in scoring}
    published = changed(config, usual | protocol)
    ours = dotted(config) | {"env.max_steps": suite.max_steps}
    theirs = dotted(published) | {"env.max_steps": open_suite(published.env).max_steps}
    found = [f"{key}={spell_briefly(ours[key])}" for key in usual | protocol if ours[key] != theirs[key]]
    if len(tasks := suite.select_tasks(config.eval.tasks)) < len(suite.tasks):
        found.append(f"eval.tasks={spell_briefly(tasks)}")
    return found


def _scoring_keys(config: Config) -> list[str]:
    declared = declared_roles(type(config))
    own = (f"env.{key}" for key in type(config.env).model_fields if key != "suite")
    return [key for key in own if role_of(key, declared).effect == "scoring"]
