"""vla_rl.json and platform.yaml: how a checkpoint that vla-rl saved was trained. Published ones have neither."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from vla_rl.config.files import read_json
from vla_rl.config.model import ModelSettings
from vla_rl.config.validation import validate
from vla_rl.errors import InputError, unknown_version

RECORD, PLATFORM = "vla_rl.json", "platform.yaml"
RUN_RECORD = "run.json"  # marks a run's folder
LORA = ("lora_rank", "lora_alpha")
_NO_SETTINGS = ("format_version", "preset", "trained_with", "base")
_VERSION = 1
_ADAPTER_VERSION = 2  # written for a LoRA checkpoint, so that releases without LoRA refuse it


class Base(BaseModel):
    """What a LoRA checkpoint records of its base weights."""

    path: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=4000)]
    revision: Annotated[str, Field(pattern=r"^\w{1,64}$")] | None = None  # the commit, if the path is a Hub id
    files: list[Annotated[str, Field(pattern=r"^[^/\x00][^\x00]{0,250}$")]]
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    adapt: bool  # they were opened with model.adapt


@dataclass(frozen=True)
class Record:
    settings: dict[str, Any] = field(default_factory=dict)  # the kind's own are checked once the kind is known
    preset: str | None = None  # of the published checkpoint that this one descends from
    trained_with: dict[str, Any] = field(default_factory=dict)  # the suite's settings, as dotted keys
    base: Base | None = None  # if the folder holds an adapter

    @classmethod
    def read(cls, folder: Path) -> "Record":
        """Empty for a checkpoint that other code saved."""
        file = folder / RECORD
        if not file.exists():
            return cls()
        content = read_json(file)
        if content.get("format_version") not in (_VERSION, _ADAPTER_VERSION):
            raise unknown_version(file)
        own = {key: value for key, value in content.items() if key not in (*ModelSettings.model_fields, *_NO_SETTINGS)}
        try:
            common = validate(ModelSettings, {key: content.get(key) for key in (*ModelSettings.recorded_keys(), *LORA)})
        except InputError as error:
            raise InputError(f"In {file}: {error}") from None
        settings = own | common.model_dump(include=common.model_fields_set)
        trained_with = content["trained_with"] if isinstance(content.get("trained_with"), dict) else {}
        return cls(
            {key: value for key, value in settings.items() if value is not None},
            content.get("preset") and str(content["preset"]),
            trained_with,
            _read_base(content, file) if content.get("base") or content.get("lora_rank") else None,
        )

    def write(self, folder: Path) -> None:
        content = {"format_version": _ADAPTER_VERSION if self.base else _VERSION, **self.settings}
        content |= {"preset": self.preset, "trained_with": self.trained_with}
        content |= {"base": self.base.model_dump()} if self.base else {}
        (folder / RECORD).write_text(json.dumps(content, indent=2) + "\n")


def _read_base(content: dict[str, Any], file: Path) -> Base:
    try:
        base = Base.model_validate(content.get("base"))
    except ValidationError:
        base = None
    if not (base and all(content.get(key) for key in LORA)) or any(".." in Path(name).parts for name in base.files):
        raise InputError(f"{file} does not say what the adapter was trained on. Download or copy it again.")
    return base
