"""The roles of a stored run's keys, and the values of those that its release lacked."""

import functools
from typing import Any, Literal, NamedTuple

from vla_rl.config import plugins
from vla_rl.config.model import ModelSettings
from vla_rl.config.roles import Role, declared_roles, role_of
from vla_rl.config.schema import Config, EnvSettings
from vla_rl.config.validation import defaults
from vla_rl.runs.earlier import FORMERLY
from vla_rl.suite import Suite

# A result's protocol has these model.* keys without the prefix. Others keep it, so no reader needs the kind's code.
SHORT_KEYS = ("kind", "attention", "head", "stop_token", "action_std", "unnorm_key", "num_images", "use_proprio")
_OF_A_POLICY = ("model", "acting")
_OF_A_METHOD = (*_OF_A_POLICY, "learning", "length")


class Schema(NamedTuple):
    roles: dict[str, Role]
    unless_recorded: dict[str, Any]

    def role(self, key: str) -> Role:
        return role_of(key, self.roles)

    def with_model(self, model: type[ModelSettings]) -> "Schema":
        usual = {f"model.{key}": FORMERLY.get(f"model.{key}", value) for key, value in defaults(model).items()}
        return Schema(self.roles | declared_roles(model, "model."), self.unless_recorded | usual)

    def affects_score(self, key: str, settings: dict[str, Any]) -> bool:
        return self.role(key).effect == "scoring" and self.role(key).is_read("eval", settings)

    def affects_method(self, key: str, command: str, settings: dict[str, Any]) -> bool:
        """Whether it changes what this command learns, or how the weights act. The seed does not count."""
        role = self.role(key)
        if not role.is_read(command, settings):
            return False
        if command == "eval":
            return role.effect in _OF_A_POLICY
        # The simulator that scores the weights is also the one that trains them.
        return role.effect in _OF_A_METHOD or (role.effect == "scoring" and key.startswith("env."))

    def method_of(self, command: str, settings: dict[str, Any]) -> dict[str, Any]:
        """If the model's kind is not installed, each of its own keys counts as part of the model."""
        kind = _installed("model kind", settings.get("model.kind") or "openvla_oft")  # the first release's kind
        schema = self.with_model(kind.settings_type) if kind else self
        whole = schema.unless_recorded | settings
        return {key: value for key, value in whole.items() if schema.affects_method(key, command, whole)}


def model_keys_of(protocol: dict[str, Any]) -> dict[str, Any]:
    """The model.* settings in a result's protocol."""
    short = {f"model.{key}": value for key, value in protocol.items() if key in SHORT_KEYS}
    return short | {key: value for key, value in protocol.items() if key.startswith("model.")}


def installed_suite(name: object) -> type[Suite] | None:
    return _installed("suite", name)


def _installed(kind: Literal["suite", "model kind"], name: object) -> Any:
    """A file that a run folder names is never imported."""
    if not isinstance(name, str) or plugins.in_file(name):
        return None
    try:
        return plugins.load_class(kind, name)
    except Exception:  # it is not installed here, or its own imports fail
        return None


def schema_of(suite: object) -> Schema:
    """If that suite is not installed, each of its own keys affects both the score and learning."""
    found = installed_suite(suite)
    return schema_with(found.settings_type if found else EnvSettings)


@functools.cache
def schema_with(env: type[EnvSettings]) -> Schema:
    roles = declared_roles(Config) | declared_roles(env, "env.")
    usual = defaults(Config) | {f"env.{key}": value for key, value in defaults(env).items()}
    return Schema(roles, usual | {key: value for key, value in FORMERLY.items() if key in usual})
