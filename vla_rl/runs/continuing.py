"""What a command takes from the run that it continues, before the job is planned."""

import contextlib
from pathlib import Path
from typing import Any

from vla_rl.config.recipe import dotted, given_keys, typed_keys, with_given
from vla_rl.config.roles import declared_roles, role_of
from vla_rl.config.schema import Config
from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError
from vla_rl.runs.claim import RunRecord, read_run_record
from vla_rl.runs.earlier import former_defaults
from vla_rl.runs.folder import RunFolder
from vla_rl.suite import open_suite


class EarlierRun:
    """A run of the same command, as it was found before its folder was locked."""

    def __init__(self, folder: RunFolder, record: RunRecord, config: Config) -> None:
        self.folder, self.record, self._config = folder, record, config
        self.former_defaults = self._read_former_defaults() if record.inherited is None else record.inherited

    @classmethod
    def find(cls, config: Config, job_name: str) -> list["EarlierRun"]:
        """The one in output_dir. Without that, the unfinished ones that have the settings that `config` gives."""
        found = []
        for folder in [RunFolder(config.output_dir)] if config.output_dir else RunFolder.named_like(config):
            with contextlib.suppress(InputError, OSError):
                record = read_run_record(folder)
                is_same_job = record.job_name == job_name and record.settings.get("env.suite") == config.env.suite
                if is_same_job and folder.has_results() and (config.output_dir or not record.finished):
                    found.append(cls(folder, record, config))
        return [run for run in found if config.output_dir or run._has_the_given_settings()]

    @property
    def inherited(self) -> dict[str, Any]:
        """The defaults of the release that began it, for the keys that the user has not set."""
        # A model kind's own keys are in the config only if they are set.
        known = {*dotted(self._config), *(key for key in self.former_defaults if key.startswith("model."))}
        unset = known - typed_keys(self._config)
        return {key: value for key, value in self.former_defaults.items() if key in unset}

    def own_weights(self) -> Path | None:
        """Its latest checkpoint, if it began from the command's model.path and can continue without those weights."""
        settings, named = self.record.settings, self._config.model.path
        if settings.get("model.lora_rank") or self._config.algorithm.kl_coef:
            return None
        if named and named != (began_from := str(settings.get("model.path"))):
            place = expand_home(named)  # a run's folder and its `best` are recorded as the checkpoint that they meant
            if not Path(began_from).is_relative_to((place.parent if place.name == "best" else place).resolve()):
                return None
        return self.folder.latest_checkpoint()

    def _read_former_defaults(self) -> dict[str, Any]:
        config, settings = self._config, self.record.settings
        known, declared = dotted(config), declared_roles(type(config))
        original = {key: value for key, value in settings.items() if key.startswith("env.") and key in known}
        try:
            horizon = open_suite(with_given(config, original).env).default_max_steps
        except InputError:  # its files have moved
            horizon = open_suite(config.env).default_max_steps
        former = sorted(former_defaults(settings, horizon).items())
        return {key: value for key, value in former if role_of(key, declared).is_read(self.record.job_name, settings)}

    def _has_the_given_settings(self) -> bool:
        """A quick test, before the job is planned."""
        config, settings = self._config, self.record.settings
        declared, values = declared_roles(type(config)), dotted(config)
        keys = (given_keys(config) - self.inherited.keys()) & settings.keys()
        roles = {key: role_of(key, declared) for key in keys}
        compared = (key for key, role in roles.items() if role.effect not in ("machine", "location", "model"))
        return all(values[key] == settings[key] for key in compared if roles[key].is_read(self.record.job_name, values))
