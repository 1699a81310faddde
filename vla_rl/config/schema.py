"""Every setting. The defaults are those that SimpleVLA-RL published for a 7B policy."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from vla_rl.config import roles
from vla_rl.config.algorithm import AlgorithmSettings
from vla_rl.config.demos import DemoSettings
from vla_rl.config.memory import MemorySettings, MicroBatchChunks
from vla_rl.config.model import ModelSettings
from vla_rl.config.plugins import PluginName
from vla_rl.config.validation import CommaList, Settings, UserPath, expand_home

Tasks = Annotated[CommaList[str], Field(min_length=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class EnvSettings(Settings):
    suite: roles.Env[PluginName]
    """Task suite, such as tabletop or libero_spatial."""
    max_steps: roles.Env[PositiveInt | None] = None
    """Horizon, in actions per episode. Default: that of eval.protocol."""
    train_scenes: roles.TrainingScenes[Annotated[int, Field(gt=0, le=10_000_000)]] = 1000
    """Size of the pool that training draws from, in scenes a task."""
    python: roles.Location[Annotated[str, AfterValidator(lambda path: str(expand_home(path).absolute()))] | None] = None
    """Interpreter of the env actors, for a simulator whose pins clash with the model's. Default: this one."""


class RolloutSettings(Settings):
    temperature: roles.RL[PositiveFloat] = 1.6
    """Divides the logits in sampling and in the loss. Evaluation has eval.temperature."""
    noise_correlation: roles.RL[Annotated[float, Field(ge=0, le=1)]] = 0.0
    """How far the actions of a sampled chunk stray the same way, from 0 (independently) to 1. In training alone."""
    envs_per_rank: roles.Machine[Annotated[int, Field(gt=0, le=65_536)] | None] = None
    """Simulators that feed each rank. Default: those of one env actor per core, up to 32 actors, as memory allows."""
    envs_per_actor: roles.Machine[PositiveInt | None] = None
    """Simulators that share one process, at most. Default: the suite's (LIBERO 1, tabletop 64)."""


class TrainSettings(Settings):
    steps: roles.Length[PositiveInt] = 200
    """Length of the run, in steps. A step is one batch of rollouts and the update on it."""
    epochs: roles.Length[PositiveInt | None] = None
    """End the run earlier, once each training scene has been played this many times. Default: no limit."""
    protocol: roles.Operation[Literal["held_out", "simplevla", "rlinf"]] = "held_out"
    """held_out keeps the scored scenes out of training. simplevla and rlinf train and validate on them, as those do."""
    tasks: roles.TrainingScenes[Tasks | None] = None
    """Tasks to train on, by index from 0 or by name, such as [0,3]. Default: all."""
    groups: roles.RL[Annotated[int, Field(gt=0, le=10_000)]] = 64
    """Size of a step's batch, in kept groups over all ranks."""
    top_up: roles.RL[Annotated[float, Field(ge=0, le=1e6)]] = 3.0
    """Most groups played in place of dropped ones, as a multiple of train.groups. A short batch still updates."""
    minibatch_episodes: roles.RL[PositiveInt] = 128
    """Episodes an optimiser step, over all ranks."""
    micro_batch_chunks: roles.Operation[MicroBatchChunks] = 8
    """Chunks a forward and backward pass on each rank, or auto to probe it. Sets the memory, and not the gradient."""
    lr: roles.RL[PositiveFloat] = 5e-6
    """AdamW's learning rate. With LoRA the default is 1e-4."""
    warmup_steps: roles.RL[NonNegativeInt] = 0
    """Training steps over which the learning rate rises from 0 to train.lr."""
    weight_decay: roles.Optimizer[NonNegativeFloat] = 0.01
    """AdamW's weight decay."""
    betas: roles.RL[Annotated[CommaList[Decay], Field(min_length=2, max_length=2)]] = Field(default=[0.9, 0.999])
    """AdamW's two decay rates in RL, such as [0.9,0.95]."""
    max_grad_norm: roles.Optimizer[PositiveFloat] = 1.0
    """The gradient's norm is clipped to this."""
    save_every: roles.Operation[NonNegativeInt] = 25
    """Steps between checkpoints. The last step is always saved; 0 saves no other."""
    save_minutes: roles.Operation[NonNegativeFloat] = 60
    """Minutes after a save at which another is made, only to resume from: the next one replaces it. 0 makes none."""
    keep_checkpoints: roles.Operation[PositiveInt | None] = None
    """Latest checkpoints to keep, beside the best one. Default: as many as fit in 256 GB and on the disk."""
    patience: roles.Length[PositiveInt] = 3
    """Steps in a row without an update that end the run."""
    max_logprob_gap: roles.Operation[PositiveFloat | None] = None
    """Stop if update/logprob_mismatch is above this, in nats per token. Default: 0.05 in float32, 0.5 in bf16."""


class EvalSettings(Settings):
    protocol: roles.Operation[str | None] = None
    """Published protocol that sets the horizon and the like, such as simplevla. Default: as the checkpoint's preset."""
    tasks: roles.Eval[Tasks | None] = None
    """Tasks to score, by index from 0 or by name, such as [0,3]. Default: all."""
    trials: roles.Eval[Annotated[int, Field(gt=0, le=100_000)]] = 50
    """Episodes a task."""
    temperature: roles.ActingInEval[PositiveFloat | None] = None
    """Sample actions at this temperature, with noise that does not depend on seed. Default: act greedily."""
    every: roles.Operation[NonNegativeInt] = 4
    """Training steps between validations. The last step is always validated; 0 adds no other."""
    held_out: roles.Optimizer[bool] = True
    """Validate, and choose the best checkpoint, on held-out scenes. With false, on the scenes that are scored."""
    at_start: roles.Operation[bool] = True
    """Validate before the first training step."""
    training_scenes: roles.Eval[bool] = False
    """Score as many training scenes too in every evaluation, even under --val-only, and give the mean of both."""
    videos: roles.Operation[NonNegativeInt] = 0
    """Episodes filmed a task. Training films its first and last validation."""


class SftSettings(Settings):
    episodes: roles.SFT[Annotated[int, Field(gt=0, le=1_000_000)]] = 3000
    """Demonstrations recorded from the suite's scripted expert, in episodes, if demos.path is not set."""
    demos_per_task: roles.SFT[PositiveInt | None] = None
    """Learn from only the first so many demonstrations of each task, such as 1. Default: all."""
    held_out: roles.SFT[Annotated[float, Field(ge=0, le=0.5)]] = 0.05
    """Share of the episodes that is not learnt from, and gives the held-out loss."""
    augment: roles.Demos[bool] = True
    """Crop the frames of demos.path at random and change their colours, as OpenVLA does."""
    pad_chunks: roles.Demos[bool] = False
    """Learn from the last steps of demos.path's episodes too, repeating the last action to fill their chunks."""
    statistics: roles.Demos[Literal["auto", "demos", "checkpoint"]] = "auto"
    """What scales demos.path's actions and states. auto keeps the checkpoint's if they are this robot's, else demos."""
    loaders: roles.Operation[Annotated[int, Field(gt=0, le=256)] | None] = None
    """Processes that read and augment demonstrations for each rank. Default: one a spare core, up to 4."""
    steps: roles.SFT[PositiveInt] = 2000
    """Length of `vla-rl sft`, in optimiser steps."""
    batch_chunks: roles.SFT[Annotated[int, Field(gt=0, le=1_000_000)]] = 64
    """Chunks an optimiser step, over all ranks."""
    lr: roles.SFT[PositiveFloat] = 5e-5
    """Peak learning rate of the one-cycle schedule. With LoRA the default is 5e-4."""
    cycle_beta1: roles.SFT[bool] = False
    """Let the one-cycle schedule also move AdamW's beta1, from 0.95 to 0.85 and back. Otherwise it stays at 0.9."""
    label_smoothing: roles.SFT[NonNegativeFloat] = 0.0
    """Deviation of the Gaussian that spreads a label over nearby bins, in normalised action units (-1 to 1)."""
    from_scratch: roles.SFT[bool] = False
    """Start from random weights, keeping only the checkpoint's architecture and small files."""
    save_every: roles.Operation[NonNegativeInt] = 0
    """Steps between checkpoints. The last step is always saved; 0 saves no other."""
    eval_every: roles.Operation[NonNegativeInt] = 0
    """Steps between validations in the simulator. The last step is always validated; 0 adds no other."""
    evaluate: roles.Operation[bool] = True
    """Validate in the simulator at all. With false, no env is started, and model.platform may be any robot."""


class CollectSettings(Settings):
    source: roles.Collect[Literal["policy", "expert"]] = "policy"
    """Who plays for `vla-rl collect`: the policy at model.path, or the suite's scripted expert."""
    episodes: roles.Operation[Annotated[int, Field(gt=0, le=1_000_000)]] = 100
    """Episodes to play, on the training scenes of each of train.tasks in turn."""
    keep: roles.Collect[Literal["successes", "all"]] = "successes"
    """Which of them go into the data set: successes or all."""
    temperature: roles.Collect[PositiveFloat | None] = None
    """Sample the policy's actions at this temperature. Default: act greedily."""
    video: roles.Operation[bool] = False
    """Store frames as MP4, which is smaller and lossy. Default: as PNG."""


class LogSettings(Settings):
    backends: roles.Operation[CommaList[Literal["wandb", "tensorboard", "swanlab"]]] = Field(default=[])
    """Loggers beside the console and metrics.jsonl, from wandb, tensorboard and swanlab. Each is an extra."""
    project: roles.Operation[str] = "vla-rl"
    """Project name given to those loggers."""
    name: roles.Operation[str | None] = None
    """Run name given to those loggers. Default: the name of output_dir."""
    offline: roles.Operation[bool] = False
    """Keep wandb and SwanLab offline. They also fall back to that when they have no network or no key."""


class FaultSettings(Settings):
    attempts: roles.Operation[PositiveInt] = 3
    """Simulator faults in one episode before it is given up."""
    env_timeout: roles.Operation[PositiveFloat] = 300
    """Seconds that a simulator may take to load a scene or play a chunk, before it counts as hung."""
    env_growth_gib: roles.Operation[PositiveFloat] = 3
    """GiB that an env actor may grow by after its first episode, before it counts as leaking."""
    restarts: roles.Operation[NonNegativeInt] = 3
    """Times in a row that the ranks are started again from the same checkpoint, after one is lost."""
    rank_timeout: roles.Operation[PositiveFloat] = 1800
    """Seconds in which no rank gets on with its work, before they count as hung."""
    stop_timeout: roles.Operation[PositiveFloat] = 600
    """Seconds from a signal to the exit. If the update and the save take longer, the last checkpoint stands."""
    disk_timeout: roles.Operation[NonNegativeFloat] = 3600
    """Seconds to wait for room for the last checkpoint and the results, if the disk is full."""


class RaySettings(Settings):
    address: roles.Machine[str | None] = None
    """Ray cluster to join, as HOST:PORT or auto. Default: start a private one on loopback."""
    ranks_per_node: roles.Operation[PositiveInt | None] = None
    """Most ranks on one node of that cluster. Default: as many as fit, on as few nodes as possible."""
    env_nodes: roles.Operation[Literal["rank", "cpu"]] = "rank"
    """Where that cluster's env actors run: on their rank's node, or on the cpu nodes, which have no GPU and no rank."""


class Config(Settings):
    _typed: frozenset[str] | None = None  # see `typed_keys`

    output_dir: roles.Machine[UserPath | None] = None
    """Folder for this run's files. A run that it holds is continued. Default: runs/SUITE-DATE-TIME."""
    allow_changes: roles.Operation[CommaList[str]] = Field(default=[])
    """Keys that may differ from those that a continued run had, such as [train.lr]."""
    seed: roles.Seed[Annotated[int, Field(ge=0, lt=2**64)]] = 0
    """Seeds the order of training scenes and the sampling. Evaluation does not depend on it."""
    deterministic: roles.Rounding[bool] = False
    """Make episodes bit-equal for any number of envs and ranks, by giving the model one observation at a time."""
    device: roles.Operation[Literal["auto", "cpu", "cuda"]] = "auto"
    """Where the ranks run: cpu, cuda, or auto for cuda if there is a GPU."""
    ranks: roles.Machine[PositiveInt | None] = None
    """Policy processes, over all nodes; each takes one GPU. Default: every GPU, or 1 on the CPU."""
    in_process: roles.Operation[bool] = False
    """Run one rank inside the launching process, so that breakpoints work. A fault then ends the job."""
    precision: roles.Acting[Literal["float32", "bf16"] | None] = None
    """float32 or bf16 compute. Trained weights stay float32. Default: bf16 on GPUs, float32 on the CPU."""
    compile: roles.Operation[Literal["auto"] | bool] = "auto"
    """torch.compile each block, after a check: true, false, or auto for training a large model on GPUs, if faster."""
    model: ModelSettings = ModelSettings()
    env: EnvSettings
    rollout: RolloutSettings = RolloutSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    train: TrainSettings = TrainSettings()
    memory: MemorySettings = MemorySettings()
    eval: EvalSettings = EvalSettings()
    sft: SftSettings = SftSettings()
    demos: DemoSettings = DemoSettings()
    collect: CollectSettings = CollectSettings()
    log: LogSettings = LogSettings()
    faults: FaultSettings = FaultSettings()
    ray: RaySettings = RaySettings()

    @model_validator(mode="after")
    def _one_rank_in_process(self) -> "Config":
        if self.in_process and (self.ray.address or self.ranks not in (None, 1)):
            raise ValueError("in_process=true runs one rank on this machine. Leave ranks and ray.address out.")
        return self


class ResolvedEnv(EnvSettings):
    """For type checkers. At run time the section has the suite's own class."""

    max_steps: roles.Env[PositiveInt]


class ResolvedRollout(RolloutSettings):
    envs_per_rank: roles.Machine[PositiveInt]
    envs_per_actor: roles.Machine[PositiveInt]


class ResolvedConfig(Config):
    """What planning returns: the keys that depend on the hardware or the protocol all have values."""

    device: roles.Operation[Literal["cpu", "cuda"]]
    ranks: roles.Machine[PositiveInt]
    precision: roles.Acting[Literal["float32", "bf16"]]
    env: ResolvedEnv
    rollout: ResolvedRollout

    @model_validator(mode="after")
    def _has_horizon(self) -> "ResolvedConfig":
        if not self.env.max_steps:
            raise ValueError("A resolved config needs env.max_steps.")
        return self
