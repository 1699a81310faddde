"""The `model.*` keys, which `load_policy` takes too."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from vla_rl.config import roles
from vla_rl.config.plugins import PluginName
from vla_rl.config.validation import Settings, UserPath


class ModelSettings(Settings):
    path: roles.Location[str | None] = None
    """Checkpoint: a folder, a run folder (its latest checkpoint) or a Hub id. Default: the suite's own, if any."""
    preset: roles.Model[Literal["simplevla", "rlinf", "oft", "openvla", "none"] | None] = None
    """Published family, for its settings and protocol: simplevla, rlinf, oft, openvla or none. Default: by Hub id."""
    kind: roles.Model[PluginName | None] = None
    """Kind of model: openvla_oft, or openvla for autoregressive decoding. Default: as saved, or the preset's."""
    attention: roles.Model[Literal["bidirectional", "causal"] | None] = None
    """bidirectional or causal, as it was trained. Default: as saved, or the preset's. openvla is always causal."""
    head: roles.Model[Literal["tokens", "l1"] | None] = None
    """What reads the actions out: tokens or l1. Default: l1 if the checkpoint has that head."""
    action_std: roles.Model[PositiveFloat | None] = None
    """Deviation of samples around the L1 head's normalised output, at temperature 1. Default: as saved, else 0.1."""
    stop_token: roles.Model[bool | None] = None
    """End OpenVLA-OFT's sequence with STOP; false if RLinf trained it. Default: as saved, or the preset's."""
    platform: roles.Model[PluginName | None] = None
    """Robot: a platform's name, a YAML file or file.py:name. Default: as saved, $ROBOT_PLATFORM or the suite's."""
    unnorm_key: roles.Model[str | None] = None
    """Data set whose statistics scale actions; KEY_no_noops is tried too. Default: as saved, else the only one."""
    num_images: roles.Model[PositiveInt | None] = None
    """Cameras that the policy reads, main camera first. Default: as saved, or the preset's."""
    use_proprio: roles.Model[bool | None] = None
    """Give the policy the robot's state. Default: true if the checkpoint has a proprio projector."""
    adapt: roles.Model[bool] = False
    """Take a checkpoint to another action size, chunk length, kind or head. It then needs fine-tuning."""
    fallback_path: roles.Location[UserPath | None] = None
    """Folder with the statistics, tokenizer or image processor that model.path lacks, such as the SFT checkpoint."""
    lora_rank: roles.Model[Annotated[int, Field(ge=0, le=1024)] | None] = None
    """Train a LoRA adapter of this rank on frozen weights. Default: as saved, else 0, which trains all weights."""
    lora_alpha: roles.Model[PositiveFloat | None] = None
    """The adapter's output is scaled by this over its rank. Default: as saved, else the rank."""
    base_path: roles.Location[str | None] = None
    """Folder or Hub id of the weights under a LoRA adapter. Default: those that the adapter names."""
