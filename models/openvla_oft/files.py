"""Which files hold a checkpoint's weights: its own, or those of the base that an unmerged PEFT adapter names."""

import contextlib
import re
from pathlib import Path
from typing import Any

from vla_rl.checkpoints.locating import Location, locate
from vla_rl.checkpoints.presets import has_adapter_on_top
from vla_rl.config.files import read_json
from vla_rl.config.model import ModelSettings
from vla_rl.errors import InputError
from vla_rl.storage.record import Record

from .schemas import PeftConfig
from .shards import shard_names
from .side_files import side_file_shapes

STATISTICS = "dataset_statistics.json"
_INDEX, _ONLY_SHARD = "model.safetensors.index.json", "model.safetensors"
_SHARD = re.compile(r"[^/\0]{1,200}\.safetensors")
_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_ADAPTER_FOLDER, _ADAPTER_CONFIG = "lora_adapter", "adapter_config.json"


class Files:
    """Names are relative to the checkpoint's folder. Those of files outside it are absolute."""

    def __init__(
        self, location: Location, settings: ModelSettings, download: bool = False, under_adapter: bool = False
    ) -> None:
        self._own = self.base = location
        self._homes = [location.folder]  # of small files and side files, in the order in which they are looked for
        self.adapter: PeftConfig | None = None
        self._adapter_folder = None if under_adapter else _unmerged_adapter(location, settings)
        if self._adapter_folder:
            file = self._adapter_folder / _ADAPTER_CONFIG
            PeftConfig.check(content := read_json(file), file)
            self.adapter = PeftConfig(**content)
            if settings.base_path or not _is_on_top(location, settings):
                self.base = self._locate_base(settings.base_path or self.adapter.base_model_name_or_path, download)
            beside = [location.folder.parent] if location.folder.name == _ADAPTER_FOLDER else []
            self._homes += [*beside, self.base.folder]
        self.has_unused_adapter = not self.adapter and (location.folder / _ADAPTER_FOLDER).is_dir()
        self.config_file = self.base.folder / "config.json"
        self.config: dict[str, Any] = read_json(self.config_file)
        if self.config.get("model_type") != "openvla":
            raise InputError(f"config.json of {self.base.path} is not OpenVLA's. Choose another model.path.")
        if projector := self.side_file("noisy_action_projector"):
            raise InputError(
                f"{location.path} was trained with a diffusion head ({projector}), which is not built. "
                "Use a checkpoint with the token head or the L1 head."
            )

    def small_file(self, name: str) -> Path | None:
        return next((home / name for home in self._homes if (home / name).exists()), None)

    def shards(self) -> list[str]:
        return [self._name(self.base.folder / name) for name in self._shards_of_base()]

    def adapter_file(self) -> str | None:
        if not self._adapter_folder:
            return None
        safe, zipped = (self._adapter_folder / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin"))
        return self._name(zipped if zipped.exists() and not safe.exists() else safe)

    def side_file(self, part: str) -> str | None:
        """The name of `<part>--<step>_checkpoint.pt`, if there is one. It may have no step."""
        for home in self._homes:
            files = sorted([*home.glob(f"{part}--*_checkpoint.pt"), *home.glob(f"{part}--checkpoint.pt")])
            for file in sorted(set(home.glob(f"{part}*")) - set(files)):
                if file.suffix in _WEIGHTS and file.name not in self._shards_of_base():
                    raise InputError(
                        f"{file} would not be read. If it holds the model's {part}, save it with torch.save as "
                        f"{part}--checkpoint.pt. Otherwise move it out of the folder."
                    )
            if len(files) > 1:
                raise InputError(f"{home} has several {part} files: {', '.join(f.name for f in files)}. Keep one.")
            # OpenVLA-OFT's fine-tuning saves statistics beside every head that it used. The base's heads are stale.
            if files or (home / STATISTICS).exists():
                return self._name(files[0]) if files else None
        return None

    def was_trained_with_adapter(self, part: str) -> bool:
        """If so, its side file replaces whatever the base and the adapter hold for that part."""
        name = self.side_file(part)
        return bool(self.adapter and name and (self._own.folder / name).parent != self.base.folder)

    def has(self, part: str) -> bool:
        if self.side_file(part):
            return True
        if (self.base.folder / _INDEX).exists():
            names = list(self._weight_map())
        else:
            self.base.fetch([_ONLY_SHARD])
            names = shard_names(self.base.folder / _ONLY_SHARD)
        return any(name.startswith(f"{part}.") for name in names)

    def has_film(self) -> bool:
        return bool(self.side_file("vision_backbone")) or self.has("vision_backbone.featurizer.blocks.0.scale")

    def fetch_and_check(self, names: list[str]) -> None:
        self.base.fetch(self._shards_of_base())
        self._own.fetch([name for name in names if not Path(name).is_absolute()])
        for name in names:
            (shard_names if name.endswith(".safetensors") else side_file_shapes)(self._own.folder / name)

    def _name(self, file: Path) -> str:
        return str(file.relative_to(self._own.folder) if file.is_relative_to(self._own.folder) else file)

    def _shards_of_base(self) -> list[str]:
        return sorted(set(self._weight_map().values())) if (self.base.folder / _INDEX).exists() else [_ONLY_SHARD]

    def _weight_map(self) -> dict[str, str]:
        files = read_json(self.base.folder / _INDEX).get("weight_map")
        if not (isinstance(files, dict) and files and all(_SHARD.fullmatch(str(name)) for name in files.values())):
            raise InputError(f"{self.base.folder / _INDEX} should list files of its own folder. Download it again.")
        return files

    def _locate_base(self, path: str | None, download: bool) -> Location:
        what = f"{self._own.path} is an unmerged LoRA adapter"
        advice = "Name the checkpoint that it was trained on as model.base_path."
        if not path:
            raise InputError(f"{what}, and its {_ADAPTER_CONFIG} names no base. {advice}")
        try:
            base = locate(path, download)
            if Record.read(base.folder).base or not _has_weights(base):
                raise InputError("It holds no whole weights.")
        except InputError as error:
            cause = str(error).replace("model.path", "model.base_path")
            raise type(error)(f"{what}, and its base cannot be opened at {path}. {advice}\n{cause}") from None
        return base


def _unmerged_adapter(location: Location, settings: ModelSettings) -> Path | None:
    """OpenVLA-OFT and SimpleVLA-RL leave lora_adapter/ beside the weights that they have merged it into."""
    if (location.folder / _ADAPTER_CONFIG).exists():
        return location.folder
    inner = location.folder / _ADAPTER_FOLDER
    if inner.is_dir() and (settings.base_path or not _has_weights(location) or _is_on_top(location, settings)):
        return inner
    return None


def _is_on_top(location: Location, settings: ModelSettings) -> bool:
    """Whether lora_adapter/ is known to apply to the weights beside it."""
    has_both = (location.folder / _ADAPTER_FOLDER).is_dir() and _has_weights(location)
    return has_both and has_adapter_on_top(settings, location.path)


def _has_weights(location: Location) -> bool:
    if (location.folder / _INDEX).exists():
        return True
    with contextlib.suppress(InputError):
        location.fetch([_ONLY_SHARD])
    return (location.folder / _ONLY_SHARD).exists()
