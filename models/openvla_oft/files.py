"""Which files hold a checkpoint's weights: its own, or those of the base that an unmerged PEFT adapter names."""

import contextlib
from pathlib import Path
from typing import Any

from vla_rl.checkpoint import STATISTICS
from vla_rl.checkpoints.locating import locate
from vla_rl.config.files import read_json
from vla_rl.errors import InputError
from vla_rl.storage.location import INDEX, ONLY_SHARD, Location
from vla_rl.storage.record import Record

from .presets import has_adapter_on_top
from .pt_files import state_dict_shapes
from .schemas import PeftConfig
from .settings import OpenVLASettings
from .shards import shard_names

HEAD_FILES = ("*_checkpoint.pt", "*--checkpoint.pt", "action_head*", "proprio_projector*")
_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_ADAPTER_FOLDER, _ADAPTER_CONFIG = "lora_adapter", "adapter_config.json"


class Files:
    """Names are relative to the checkpoint's folder. Those of files outside it are absolute."""

    def __init__(
        self, location: Location, settings: OpenVLASettings, download: bool = False, under_adapter: bool = False
    ) -> None:
        self._own = self.base = location
        self._folders = [location.folder]  # searched in order for config files and head checkpoints
        self.adapter: PeftConfig | None = None
        self._adapter_folder = None if under_adapter else _unmerged_adapter(location, settings)
        if self._adapter_folder:
            file = self._adapter_folder / _ADAPTER_CONFIG
            PeftConfig.check(content := read_json(file), file)
            self.adapter = PeftConfig(**content)
            if settings.base_path or not _is_on_top(location, settings):
                self.base = self._locate_base(settings.base_path or self.adapter.base_model_name_or_path, download)
            beside = [location.folder.parent] if location.folder.name == _ADAPTER_FOLDER else []
            self._folders += [*beside, self.base.folder]
        self.has_unused_adapter = not self.adapter and (location.folder / _ADAPTER_FOLDER).is_dir()
        self.config_file = self.base.folder / "config.json"
        self.config: dict[str, Any] = read_json(self.config_file)
        if self.config.get("model_type") != "openvla":
            raise InputError(f"config.json of {self.base.path} is not OpenVLA's. Choose another model.path.")
        if projector := self.pt_file("noisy_action_projector"):
            raise InputError(
                f"{location.path} was trained with a diffusion head ({projector}), which is not supported. "
                "Use a checkpoint with the token head or the L1 head."
            )

    def statistics(self, file: Path) -> dict[str, Any]:
        """By data set. A base model has no such file, and has those of its pretraining in its config."""
        return read_json(file) if file.exists() else self.config.get("norm_stats") or {}

    def config_path(self, name: str) -> Path | None:
        return next((folder / name for folder in self._folders if (folder / name).exists()), None)

    def shards(self) -> list[str]:
        return [self._name(self.base.folder / name) for name in self.base.shards()]

    def adapter_file(self) -> str | None:
        if not self._adapter_folder:
            return None
        safe, zipped = (self._adapter_folder / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin"))
        return self._name(zipped if zipped.exists() and not safe.exists() else safe)

    def pt_file(self, part: str) -> str | None:
        """The name of `<part>--<step>_checkpoint.pt`, if there is one. It may have no step."""
        for folder in self._folders:
            files = sorted([*folder.glob(f"{part}--*_checkpoint.pt"), *folder.glob(f"{part}--checkpoint.pt")])
            for file in sorted(set(folder.glob(f"{part}*")) - set(files)):
                if file.suffix in _WEIGHTS and file.name not in self.base.shards():
                    raise InputError(
                        f"{file} would not be read. If it holds the model's {part}, save it with torch.save as "
                        f"{part}--checkpoint.pt. Otherwise move it out of the folder."
                    )
            if len(files) > 1:
                raise InputError(f"{folder} has several {part} files: {', '.join(f.name for f in files)}. Keep one.")
            # OpenVLA-OFT's fine-tuning saves statistics beside every head that it used. The base's heads are stale.
            if files or (folder / STATISTICS).exists():
                return self._name(files[0]) if files else None
        return None

    def was_trained_with_adapter(self, part: str) -> bool:
        """If so, its .pt file replaces whatever the base and the adapter hold for that part."""
        name = self.pt_file(part)
        return bool(self.adapter and name and (self._own.folder / name).parent != self.base.folder)

    def has(self, part: str) -> bool:
        if self.pt_file(part):
            return True
        if (self.base.folder / INDEX).exists():
            names = list(self.base.weight_map())
        else:
            self.base.fetch([ONLY_SHARD])
            names = shard_names(self.base.folder / ONLY_SHARD)
        return any(name.startswith(f"{part}.") for name in names)

    def has_film(self) -> bool:
        return bool(self.pt_file("vision_backbone")) or self.has("vision_backbone.featurizer.blocks.0.scale")

    def fetch_and_check(self, names: list[str]) -> None:
        self.base.fetch(self.base.shards())
        self._own.fetch([name for name in names if not Path(name).is_absolute()])
        for name in names:
            (shard_names if name.endswith(".safetensors") else state_dict_shapes)(self._own.folder / name)

    def _name(self, file: Path) -> str:
        return str(file.relative_to(self._own.folder) if file.is_relative_to(self._own.folder) else file)

    def _locate_base(self, path: str | None, download: bool) -> Location:
        what = f"{self._own.path} is an unmerged LoRA adapter"
        advice = "Name the checkpoint that it was trained on as model.base_path."
        if not path:
            raise InputError(f"{what}, and its {_ADAPTER_CONFIG} names no base. {advice}")
        try:
            base = locate(path, download, patterns=HEAD_FILES)
            if Record.read(base.folder).base or not _has_weights(base):
                raise InputError("It holds no whole weights.")
        except InputError as error:
            cause = str(error).replace("model.path", "model.base_path")
            raise type(error)(f"{what}, and its base cannot be opened at {path}. {advice}\n{cause}") from None
        return base


def is_openvla(folder: Path) -> bool:
    """An unmerged adapter may have no config of its own. Its base is checked when it is opened."""
    config = folder / "config.json"
    if config.exists() and read_json(config).get("model_type") == "openvla":
        return True
    return (folder / _ADAPTER_CONFIG).exists() or (folder / _ADAPTER_FOLDER).is_dir()


def _unmerged_adapter(location: Location, settings: OpenVLASettings) -> Path | None:
    """OpenVLA-OFT and SimpleVLA-RL leave lora_adapter/ beside the weights that they have merged it into."""
    if (location.folder / _ADAPTER_CONFIG).exists():
        return location.folder
    inner = location.folder / _ADAPTER_FOLDER
    if inner.is_dir() and (settings.base_path or not _has_weights(location) or _is_on_top(location, settings)):
        return inner
    return None


def _is_on_top(location: Location, settings: OpenVLASettings) -> bool:
    """Whether lora_adapter/ is known to apply to the weights beside it."""
    has_both = (location.folder / _ADAPTER_FOLDER).is_dir() and _has_weights(location)
    return has_both and has_adapter_on_top(settings, location.path)


def _has_weights(location: Location) -> bool:
    if (location.folder / INDEX).exists():
        return True
    with contextlib.suppress(InputError):
        location.fetch([ONLY_SHARD])
    return (location.folder / ONLY_SHARD).exists()
