"""What a command takes from the run that it continues, before the job is planned."""

import contextlib
from pathlib import Path
from typing import Any

from vla_rl.config.recipe import config_from, dotted, given_keys, typed_keys
from vla_rl.config.roles import declared_roles, role_of
from vla_rl.config.schema import Config
from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError
from vla_rl.resume.claim import RunRecord, read_run_record
from vla_rl.resume.earlier import former_defaults
from vla_rl.tracking.run_folder import RunFolder


class EarlierRun:
    """A run of the same command, as it was found before its folder was locked."""

    def __init__(self, folder: RunFolder, record: RunRecord) -> None:
        self.folder, self.record = folder, record

    @classmethod
    def find(cls, config: Config, command: str) -> "EarlierRun | None":
        """In output_dir, or else the latest unfinished one with all the settings that `config` gives."""
        for folder in [RunFolder(config.output_dir)] if config.output_dir else RunFolder.named_like(config):
            with contextlib.suppress(InputError, OSError):
                run = cls(folder, read_run_record(folder))
                is_like = run.record.command == command and run.record.settings.get("env.suite") == config.env.suite
                if is_like and folder.has_results() and (config.output_dir or run._is_meant_by(config)):
                    return run
        return None

    def inherited(self, config: Config) -> dict[str, Any]:
        """The defaults of the release that began it, for the keys that the user has not set."""
        record, known = self.record, dotted(config).keys() - typed_keys(config)
        former = former_defaults(record.settings) if record.inherited is None else record.inherited
        declared, purpose = declared_roles(type(config)), record.command.split()[0]
        is_read = (key for key in known if role_of(key, declared).is_read(purpose, record.settings))
        return {key: former[key] for key in sorted(former.keys() & set(is_read))}

    def own_weights(self, config: Config) -> Path | None:
        """Its latest checkpoint, if that is all it needs to go on from the start that `config` names."""
        settings, named = self.record.settings, config.model.path
        needs_start = settings.get("model.lora_rank") or config.algorithm.kl_coef
        began_from = Path(str(settings.get("model.path")))
        same_start = not named or began_from == Path(named) or began_from.is_relative_to(expand_home(named).resolve())
        return None if needs_start or not same_start else next(reversed(self.folder.checkpoints()), None)

    def _is_meant_by(self, config: Config) -> bool:
        declared, values, settings = declared_roles(type(config)), dotted(config), self.record.settings
        keys = (given_keys(config) - self.inherited(config).keys()) & settings.keys()
        compared = (key for key in keys if role_of(key, declared).effect not in ("machine", "location", "model"))
        return not self.record.finished and all(values[key] == settings[key] for key in compared)


def with_given(config: Config, values: dict[str, Any]) -> Config:
    """Unlike `changed`, this leaves the other unset keys for planning to fill in."""
    given = given_keys(config)
    return config_from({key: value for key, value in dotted(config).items() if key in given} | values)
