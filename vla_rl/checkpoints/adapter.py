"""A LoRA checkpoint: an adapter in peft's layout, and the base that it was trained on. Only `load` needs torch."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from vla_rl.checkpoint import MERGED_LORA, Checkpoint
from vla_rl.config.model import ModelSettings
from vla_rl.errors import InputError
from vla_rl.preprocessing import Preprocessor
from vla_rl.storage import readers
from vla_rl.storage.record import Base

if TYPE_CHECKING:
    from vla_rl.policy import Policy
    from vla_rl.sizes import Sizes

STEM = "adapter_model"
WEIGHTS = f"{STEM}.safetensors"


class AdapterCheckpoint(Checkpoint):
    """Its base may be of any kind, and that kind needs no code for LoRA."""

    def __init__(self, folder: Path, settings: ModelSettings, base: Checkpoint, trained_on: Base) -> None:
        filled = base.recorded_settings() | {"base_path": str(base.folder)}
        super().__init__(folder, settings.model_copy(update=filled), base.platform, base.new_statistics)
        self._base, self._trained_on = base, trained_on

    def read_files(self) -> None:
        """The base has read them."""

    @property
    def base(self) -> Checkpoint:
        return self._base

    @property
    def preprocessor(self) -> Preprocessor:
        return self._base.preprocessor

    @property
    def executed_actions(self) -> int:
        return self._base.executed_actions

    def as_base(self, sha256: str) -> Base:
        """A run that continues from an adapter saves adapters of the same base."""
        return self._trained_on.model_copy(update=self._base.path_and_revision())

    def weight_files(self) -> list[str]:
        return [WEIGHTS]

    def sizes(self, number_bytes: int) -> Sizes | None:
        return self._base.sizes(number_bytes)

    def describe(self) -> str:
        return f"{super().describe()}\n  on the base {self._base.settings.path}"

    def fetch_and_check_files(self) -> None:
        super().fetch_and_check_files()
        self._base.fetch_weights()
        names = self._trained_on.files
        self._base.location.fetch(names)
        same_files = set(self._base.weight_files()) <= set(names)
        if not same_files or self._base.hash_of(names) != self._trained_on.sha256:
            raise InputError(
                f"{self.settings.path} is a LoRA adapter, and {self._base.settings.path} does not hold the weights "
                f"that it was trained on (sha256 {self._trained_on.sha256}). Name those as model.base_path."
            )

    def load(self, random_weights: bool = False) -> Policy:
        from vla_rl.checkpoints.lora import Adapter

        policy = self._base.load()
        with readers.reading(self.folder):
            Adapter.read(policy, self.folder / WEIGHTS)
        return policy

    def export(self, folder: Path, precision: str | None) -> None:
        """Merges into a checkpoint like those of full fine-tuning, which the kind then exports if it can."""
        from vla_rl.checkpoints.lora import write_merged

        kind = type(self._base)
        if kind.export is Checkpoint.export:
            return write_merged(self.load(), folder, precision)
        merged = folder / "merged"
        merged.mkdir()
        write_merged(self.load(), merged, precision)
        settings = self.settings.model_copy(update={"path": str(merged)})
        kind(merged, settings, self.platform).export(folder, precision)
        (merged / MERGED_LORA).replace(folder / MERGED_LORA)  # a plugin's export need not know of it
        shutil.rmtree(merged)
