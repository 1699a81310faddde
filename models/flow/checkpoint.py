"""The kind of model `flow`. It imports no torch until the weights are read."""

from __future__ import annotations

import filecmp
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from vla_rl.checkpoint import STATISTICS, Checkpoint, Inferred, Known
from vla_rl.config.files import read_json, read_yaml
from vla_rl.config.validation import expand_home, validate
from vla_rl.errors import InputError, unknown_version
from vla_rl.normalization import Normalizers, split_keys
from vla_rl.platforms import Observation
from vla_rl.sizes import Sizes
from vla_rl.storage.location import Location
from vla_rl.utils import console

from . import inferring, lerobot, openpi
from .architecture import FULL_SIZE, Architecture
from .description import DESCRIPTION, Description, Layout
from .images import FloatLetterbox, Letterbox
from .names import Naming, measure
from .presets import PRESETS
from .settings import FlowSettings
from .sizes import estimate_sizes
from .text import TOKENIZER, Prompter
from .units import Units, unclipped

if TYPE_CHECKING:
    from .policy import FlowPolicy


class FlowCheckpoint(Checkpoint):
    settings_type = FlowSettings
    settings: FlowSettings
    file_patterns = (lerobot.STATE_FILES,)
    preset_protocols: ClassVar[dict[str, str]] = {name: p.protocol for name, p in PRESETS.items() if p.protocol}
    defaults: ClassVar[dict[str, Any]] = {"rollout.temperature": 1.0}  # the noise is then model.noise_level
    correlates_noise = True
    returns_embeddings = True
    mixes_statistics = True

    @classmethod
    def recognizes(cls, location: Location) -> bool:
        return lerobot.recognizes(location.folder) or bool(openpi.statistics_files(location.folder))

    @classmethod
    def preset_of(cls, settings: Any, recorded: str | None = None) -> str | None:
        return inferring.choose_preset(settings, recorded)

    @classmethod
    def infer(cls, known: Known) -> Inferred:
        return inferring.infer(known)

    def read_files(self) -> None:
        with lerobot.reading(self.folder):
            self.description = self._describe()
            self.platform = self.platform.model_copy(update={"image_size": self.architecture.image_size})
            self._check_settings()
            self._read_units()
        settings, own = self.settings, self.file(DESCRIPTION).exists()
        tokenizer = self.file(TOKENIZER) if own else Path(str(settings.tokenizer_path), TOKENIZER)
        self.prompter = Prompter(tokenizer, self.description, str(settings.prompt))
        if own:
            self._refuse_other_files()

    def saved_statistics(self) -> dict[str, Any]:
        """A single set serves for any model.unnorm_key: a recipe may name one, and the originals have no such key."""
        if self.is_new or self.file(DESCRIPTION).exists():
            found = super().saved_statistics()
        elif self.description.layout == "openpi":
            found = openpi.statistics(self.description.files, self.platform)
        else:
            unnamed = lerobot.LeRobotFiles(self.description.files).statistics(self.folder)
            found = {self.platform.name: unnamed} if unnamed else {}
        keys = split_keys(self.settings.unnorm_key)
        return dict.fromkeys(keys, *found.values()) if len(found) == len(keys) == 1 else found

    def config_files(self) -> dict[str, bytes]:
        description = json.dumps(self.description.model_dump(mode="json"), indent=2) + "\n"
        return super().config_files() | {DESCRIPTION: description.encode(), TOKENIZER: self.prompter.file_content}

    def other_config(self) -> bytes:
        return json.dumps(list(self.saved_statistics().values())).encode() + self.prompter.file_content

    def weight_files(self) -> list[str]:
        return [] if self.is_new else inferring.weight_files(self.location)

    def fetch_and_check_files(self) -> None:
        super().fetch_and_check_files()
        with lerobot.reading(self.folder):
            self.description = self._describe()  # until they were downloaded, the weights could not be measured

    def read_weights(self) -> dict[str, Any]:
        return self.description.naming.from_published(super().read_weights(), self.architecture.family)

    def load(self, random_weights: bool = False) -> FlowPolicy:
        """The weights stay mapped from their files, in their stored types, until the policy is placed."""
        import torch

        from .modeling import FlowModel
        from .policy import FlowPolicy

        if random_weights or self.is_new:
            return FlowPolicy(FlowModel(self.architecture), self)
        with torch.device("meta"):
            model = FlowModel(self.architecture)
        return FlowPolicy(self.load_weights(model, assign=True), self)

    def export(self, folder: Path, precision: str | None) -> None:
        """Our own config files go with the original's, so that the export opens here with nothing else."""
        from .exporting import write_published

        self.fetch_weights()
        settings, files = self.settings, self.description.files
        written = self.config_files()
        with lerobot.reading(self.folder):
            if self.description.layout == "lerobot":
                original, key = lerobot.LeRobotFiles(files), self.key_of(None)
                written |= original.export(settings, self.platform, self.statistics[key], self.prompter.file_content)
            elif self.description.layout == "openpi":
                key = self.key_of(None)
                written |= openpi.export(files, key, self.statistics[key], self.platform.chunk_length)
        for name, content in written.items():
            if not (file := folder / name).resolve().is_relative_to(folder.resolve()):
                raise InputError(f"{self.folder} names the file {name!r:.200}, which is outside it. Copy it again.")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        write_published(self, folder, precision)
        if self.description.layout == "lerobot" and settings.prompt != "task":
            is_padded = settings.prompt == "task_padded_state"
            console.warn(
                f"This model reads model.prompt={settings.prompt}, which LeRobot's files cannot record. It acts the "
                f"same only in LeRobot {'up to' if is_padded else 'after'} 0.4.4."
            )

    def units_of(self, observation: Observation | None) -> Units:
        return self._units[self.key_of(observation)]

    def sizes(self, number_bytes: int) -> Sizes:
        return estimate_sizes(self, number_bytes)

    @property
    def architecture(self) -> Architecture:
        return self.description.architecture

    @property
    def preprocessor(self) -> Letterbox:
        letterbox = Letterbox if self.description.layout == "openpi" else FloatLetterbox
        return letterbox(self.architecture.image_size, is_centered=not self.architecture.is_smolvla)

    @property
    def camera_order(self) -> list[int]:
        """For each image that the model reads, its index among the platform's cameras."""
        cameras = self.platform.cameras[: self.settings.num_images]
        if self.description.layout != "lerobot":
            return list(range(len(cameras)))
        return lerobot.LeRobotFiles(self.description.files).camera_order(cameras)

    @property
    def executed_actions(self) -> int:
        return self.settings.executed_actions or self.platform.chunk_length

    @property
    def denoising_steps(self) -> int:
        assert self.settings.denoising_steps
        return self.settings.denoising_steps

    @property
    def caches_prefix(self) -> bool:
        return self.settings.freeze_vlm and self.settings.cache_prefix

    def _describe(self) -> Description:
        if (file := self.file(DESCRIPTION)).exists():
            if (content := read_json(file)).get("format_version") != 1:
                raise unknown_version(file)
            return Description.model_validate(content)
        settings, family = self.settings, self.settings.architecture
        assert family
        if self.is_new:
            return _description("new", family, read_yaml(settings.sizes_file) if settings.sizes_file else {})
        shapes = inferring.stored_shapes(self.location)
        naming = Naming.of(shapes)
        measured = measure(naming.from_published(shapes, family)) if shapes else {}
        if not lerobot.recognizes(self.folder):
            return _description("openpi", family, measured, naming=naming, files=openpi.read_files(self.folder))
        original = lerobot.LeRobotFiles.read(self.folder)
        backbone = read_json(Path(str(settings.backbone_path), lerobot.CONFIG)) if family == "smolvla" else {}
        if family == "smolvla":
            measured.pop("head_size", None)  # it has several KV heads, so only its backbone's config tells
        return _description("lerobot", family, original.sizes(backbone) | measured, naming=naming, files=original.files)

    def _check_settings(self) -> None:
        settings, platform, padded = self.settings, self.platform, self.architecture.padded_size
        if self.executed_actions > platform.chunk_length:
            raise InputError(
                f"model.executed_actions={self.executed_actions}, but the policy predicts only {platform.chunk_length}."
                " Set it to that or fewer."
            )
        if max(platform.action_size, platform.proprio_size) > padded:
            raise InputError(
                f"The model takes states and actions of at most {padded} numbers, and the {platform.name!r} platform "
                f"has {platform.proprio_size} and {platform.action_size}. Choose another model."
            )
        if any(dim >= (most := min(platform.action_size, platform.proprio_size)) for dim in settings.delta_dims or ()):
            raise InputError(f"model.delta_dims count from 0, and must be below {most} on {platform.name!r}.")
        if self.description.layout == "lerobot":  # its export could not tell LeRobot about other values
            recorded = lerobot.LeRobotFiles(self.description.files).settings()
            for key in ("delta_dims", "aloha_units"):
                if getattr(settings, key) != recorded[key]:
                    raise InputError(f"The checkpoint's processors have {key}={recorded[key]}. Leave model.{key} out.")
            if self.architecture.family == "pi05" and settings.prompt == "task":
                raise InputError(
                    "LeRobot's pi0.5 reads the state. Set model.prompt to task_state or task_padded_state."
                )

    def _refuse_other_files(self) -> None:
        """A checkpoint of ours has its own sizes and tokenizer. Its run's config.yaml still names their sources."""
        sizes, folder, ours = self.settings.sizes_file, self.settings.tokenizer_path, self.architecture
        differs = {}
        if sizes and sizes.is_file():
            differs["sizes_file"] = _description("new", ours.family, read_yaml(sizes)).architecture != ours
        if folder and (tokenizer := expand_home(folder) / TOKENIZER).is_file():
            differs["tokenizer_path"] = not filecmp.cmp(tokenizer, self.file(TOKENIZER), shallow=False)
        if key := next(filter(differs.get, differs), None):
            raise InputError(
                f"model.{key} differs from what {self.settings.path} has saved. Leave it out. A new model needs "
                "a recipe whose checkpoint is not a flow policy."
            )

    def _read_units(self) -> None:
        settings, platform = self.settings, self.platform
        reads_state = self.architecture.family != "pi05" or settings.prompt != "task"
        needs_state = reads_state or bool(settings.delta_dims)
        if settings.use_proprio not in (None, needs_state) or (needs_state and not platform.proprio_size):
            raise InputError(
                f"This {self.architecture.family} model {'needs' if needs_state else 'does not read'} the robot's "
                f"state. Leave model.use_proprio out{', and use a platform that has a state' * needs_state}."
            )
        is_replaced = self.new_statistics or (settings.adapt and platform.action_low is not None)
        if is_replaced and (settings.delta_dims or settings.aloha_units):
            raise InputError(
                "This model's statistics are of delta actions or converted units, and cannot be replaced by those of "
                "raw actions. Set sft.statistics=checkpoint, and leave model.adapt out."
            )
        if not (is_replaced or self.saved_statistics()):
            raise InputError(
                f"{settings.path} has no statistics of its actions and states (LeRobot's normalizer files, openpi's "
                f"{openpi.NORM_STATS}, or {STATISTICS}), so its actions would be on the wrong scale. Choose a "
                "fine-tuned checkpoint, or fine-tune this one with `vla-rl sft`."
            )
        self.read_statistics(use_proprio=reads_state)
        self.settings = self.settings.model_copy(update={"use_proprio": needs_state})
        extra = openpi.EXTRA_DIVISOR if self.description.layout == "openpi" else 0.0
        dims, is_aloha = settings.delta_dims or (), bool(settings.aloha_units)
        self.normalizers = {
            key: Normalizers(unclipped(action, extra), state and unclipped(state, extra))
            for key, (action, state) in self.normalizers.items()
        }
        self.action_normalizer, self.proprio_normalizer = next(iter(self.normalizers.values()))
        self._units = {key: Units(*normalizers, dims, is_aloha) for key, normalizers in self.normalizers.items()}


def _description(layout: Layout, family: str, sizes: dict[str, Any], **others: Any) -> Description:
    """Sizes that are not given are the published ones."""
    try:
        architecture = validate(Architecture, FULL_SIZE[family].model_dump() | sizes | {"family": family})
    except InputError as error:
        raise InputError(f"In the sizes of the {family} model: {error}") from None
    return Description(layout=layout, architecture=architecture, **others)
