"""Every setting. The defaults are those that SimpleVLA-RL published for a 7B policy."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from vla_rl.config import roles
from vla_rl.config.algorithm import AlgorithmSettings
from vla_rl.config.critic import CriticSettings
from vla_rl.config.curriculum import CurriculumSettings
from vla_rl.config.demos import DemoSettings
from vla_rl.config.memory import MemorySettings, MicroBatchChunks
from vla_rl.config.model import ModelSettings
from vla_rl.config.plugins import PluginNames
from vla_rl.config.shifts import ShiftSettings
from vla_rl.config.validation import CommaList, Program, Settings, UserPath

Tasks = Annotated[CommaList[str], Field(min_length=1)]
Weight = Annotated[float, Field(ge=1e-6, le=1e6)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class EnvSettings(Settings):
    has_one_task: ClassVar[bool] = False  # its key `task` names it, and env.task=a,b then makes a mix of suites

    suite: roles.Env[PluginNames]
    """Task suite, such as tabletop or libero_spatial. Several, as a,b, share one job."""
    max_steps: roles.Env[PositiveInt | None] = None
    """Horizon, in actions per episode. Default: that of eval.protocol."""
    train_scenes: roles.TrainingScenes[Annotated[int, Field(gt=0, le=10_000_000)]] = 1000
    """Number of training scenes (initial states) per task."""
    python: roles.CodeLocation[Program | None] = None
    """Python interpreter of the env actors, for a simulator with conflicting dependencies. Default: this one."""


class RolloutSettings(Settings):
    temperature: roles.RL[PositiveFloat] = 1.6
    """Sampling temperature of training rollouts, also used in the loss. Evaluation uses eval.temperature."""
    noise_correlation: roles.RL[Annotated[float, Field(ge=0, le=1)]] = 0.0
    """Correlation of the exploration noise across a chunk, from 0 (independent) to 1. Only in training rollouts."""
    envs_per_rank: roles.Machine[Annotated[int, Field(gt=0, le=65_536)] | None] = None
    """Parallel envs per rank. Default: enough for one env actor per CPU core, at most 32 actors, as memory allows."""
    envs_per_actor: roles.Machine[PositiveInt | None] = None
    """Maximum number of envs per env actor (one process). Default: set by the suite (LIBERO 1, tabletop 64)."""


class TrainSettings(Settings):
    steps: roles.Length[PositiveInt] = 200
    """Number of training steps. A training step collects one batch of rollouts and updates the policy on it."""
    epochs: roles.Length[PositiveInt | None] = None
    """Stop earlier, once each training scene has been rolled out this many times. Default: no limit."""
    env_steps: roles.Length[PositiveInt | None] = None
    """Stop earlier, after the training step that brings the simulated actions to this many. Default: no limit."""
    protocol: roles.Operation[Literal["held_out", "simplevla", "rlinf"]] = "held_out"
    """held_out keeps the scored scenes out of training. simplevla and rlinf train and validate on them."""
    tasks: roles.TrainingScenes[Tasks | None] = None
    """Tasks to train on, by index from 0 or by name, such as [0,3]. Default: all."""
    weights: roles.TrainingScenes[Annotated[CommaList[Weight], Field(min_length=1)] | None] = None
    """Sampling weights: one for each suite, or one for each training task. Default: all tasks equally often."""
    groups: roles.GRPO[Annotated[int, Field(gt=0, le=10_000)]] = 64
    """GRPO: batch size of a training step, in groups that pass the filter, over all ranks."""
    top_up: roles.GRPO[Annotated[float, Field(ge=0, le=1e6)]] = 3.0
    """Dynamic sampling: maximum extra groups, as a multiple of train.groups. A batch that stays short is still used."""
    minibatch_episodes: roles.GRPO[PositiveInt] = 128
    """GRPO: episodes per optimiser step, over all ranks."""
    episodes: roles.PPO[Annotated[int, Field(gt=0, le=1_000_000)]] = 256
    """PPO: batch size of a training step, in episodes, over all ranks."""
    minibatch_chunks: roles.PPO[PositiveInt] = 640
    """PPO: the most chunks per optimiser step, over all ranks. The batch is shuffled, and split evenly."""
    micro_batch_chunks: roles.Operation[MicroBatchChunks] = 8
    """Chunks per forward and backward pass on each rank, or auto to measure it. It does not change the gradient."""
    lr: roles.RL[PositiveFloat] = 5e-6
    """AdamW's learning rate. With LoRA the default is 1e-4."""
    warmup_steps: roles.RL[NonNegativeInt] = 0
    """Training steps over which the learning rate rises from 0 to train.lr."""
    weight_decay: roles.Optimizer[NonNegativeFloat] = 0.01
    """AdamW's weight decay."""
    betas: roles.RL[Annotated[CommaList[Decay], Field(min_length=2, max_length=2)]] = Field(default=[0.9, 0.999])
    """AdamW's beta1 and beta2 in RL, such as [0.9,0.95]."""
    max_grad_norm: roles.Optimizer[PositiveFloat] = 1.0
    """Gradient clipping: the maximum L2 norm of the gradient."""
    save_every: roles.Operation[NonNegativeInt] = 25
    """Training steps between checkpoints. The last step is always saved; with 0, only the last is."""
    save_minutes: roles.Operation[NonNegativeFloat] = 60
    """Minutes between temporary checkpoints, which serve only for resuming and replace each other. 0 saves none."""
    keep_checkpoints: roles.Operation[PositiveInt | None] = None
    """Number of recent checkpoints to keep, besides the best. Default: as many as fit in 256 GB and on the disk."""
    record_groups: roles.Operation[Annotated[int, Field(ge=0, le=16)]] = 0
    """Groups (with PPO, episodes) of a training step to record, with their advantages, as a page in groups/."""
    record_every: roles.Operation[PositiveInt] = 10
    """Training steps between those whose groups are recorded. The first step is recorded too."""
    patience: roles.Length[PositiveInt] = 3
    """Stop after this many consecutive training steps without an update."""
    max_logprob_gap: roles.Operation[PositiveFloat | None] = None
    """Stop if update/logprob_mismatch is above this, in nats per token. Default: 0.05 in float32, 0.5 in bf16."""


class EvalSettings(Settings):
    protocol: roles.Operation[str | None] = None
    """Published evaluation protocol (horizon and so on), such as simplevla. Default: from the checkpoint's preset."""
    tasks: roles.Eval[Tasks | None] = None
    """Tasks to score, by index from 0 or by name, such as [0,3]. Default: all."""
    sample: roles.Eval[PositiveInt | None] = None
    """Score only this many of eval.tasks: a fixed sample, stratified by suite and kind of shift. For LIBERO-Plus."""
    trials: roles.Eval[Annotated[int, Field(gt=0, le=100_000)]] = 50
    """Evaluation episodes per task."""
    temperature: roles.ActingInEval[PositiveFloat | None] = None
    """Sample actions at this temperature, with noise that does not depend on seed. Default: act greedily."""
    every: roles.Operation[NonNegativeInt] = 4
    """Training steps between validations. The last step is always validated; with 0, only the last is."""
    held_out: roles.Optimizer[bool] = True
    """Validate, and choose the best checkpoint, on held-out scenes. With false, on the scenes that are scored."""
    at_start: roles.Operation[bool] = True
    """Validate before the first training step."""
    training_scenes: roles.Eval[bool] = False
    """Also score as many training scenes in every evaluation, even with --val-only, and report the mean."""
    videos: roles.Operation[NonNegativeInt] = 0
    """Trials per task on video, plus a failure or success if they show none. In training: first and last validation."""


class SftSettings(Settings):
    episodes: roles.SFT[Annotated[int, Field(gt=0, le=1_000_000)]] = 3000
    """Number of demonstrations to record from the suite's scripted expert, if demos.path is not set."""
    demos_per_task: roles.SFT[PositiveInt | None] = None
    """Train on only the first N demonstrations of each task, such as 1. Default: all."""
    held_out: roles.SFT[Annotated[float, Field(ge=0, le=0.5)]] = 0.05
    """Fraction of the demonstrations that is held out of training, to measure the held-out loss."""
    augment: roles.Demos[bool] = True
    """Augment the images of demos.path with random crops and colour jitter, as OpenVLA does."""
    pad_chunks: roles.Demos[bool] = False
    """Also train on the last timesteps of each demonstration, padding their chunks by repeating the last action."""
    statistics: roles.Demos[Literal["auto", "demos", "checkpoint"]] = "auto"
    """Normalisation statistics: demos, checkpoint, or auto for the checkpoint's only if they are this robot's."""
    loaders: roles.Operation[Annotated[int, Field(gt=0, le=256)] | None] = None
    """Data loader processes per rank. Default: one per spare CPU core, at most 4."""
    steps: roles.SFT[PositiveInt] = 2000
    """Number of optimiser steps of `vla-rl sft`."""
    batch_chunks: roles.SFT[Annotated[int, Field(gt=0, le=1_000_000)]] = 64
    """Batch size, in chunks per optimiser step, over all ranks."""
    lr: roles.SFT[PositiveFloat] = 5e-5
    """Peak learning rate of the one-cycle schedule. With LoRA the default is 5e-4."""
    cycle_beta1: roles.SFT[bool] = False
    """Let the one-cycle schedule also move AdamW's beta1, from 0.95 to 0.85 and back. Otherwise it stays at 0.9."""
    label_smoothing: roles.SFT[NonNegativeFloat] = 0.0
    """Standard deviation of the Gaussian label smoothing over action bins, in normalised action units (-1 to 1)."""
    from_scratch: roles.SFT[bool] = False
    """Start from random weights, keeping only the checkpoint's architecture and config files."""
    save_every: roles.Operation[NonNegativeInt] = 0
    """Optimiser steps between checkpoints. The last step is always saved; with 0, only the last is."""
    eval_every: roles.Operation[NonNegativeInt] = 0
    """Optimiser steps between validations in the simulator. The last step is always validated; with 0, only it is."""
    evaluate: roles.Operation[bool] = True
    """Validate in the simulator at all. With false, no env is started, and model.platform may be any robot."""


class CollectSettings(Settings):
    source: roles.Collect[Literal["policy", "expert"]] = "policy"
    """What `vla-rl collect` records: the policy at model.path, or the suite's scripted expert."""
    episodes: roles.Operation[Annotated[int, Field(gt=0, le=1_000_000)]] = 100
    """Episodes to run, on the training scenes of each of train.tasks in turn."""
    keep: roles.Collect[Literal["successes", "all"]] = "successes"
    """Which episodes go into the data set: successes or all."""
    temperature: roles.Collect[PositiveFloat | None] = None
    """Sample the policy's actions at this temperature. Default: act greedily."""
    video: roles.Operation[bool] = False
    """Store frames as MP4, which is smaller and lossy. Default: as PNG."""


class LogSettings(Settings):
    backends: roles.Operation[CommaList[Literal["wandb", "tensorboard", "swanlab"]]] = Field(default=[])
    """Loggers besides the console and metrics.jsonl, from wandb, tensorboard and swanlab. Each is an extra."""
    project: roles.Operation[str] = "vla-rl"
    """Project name given to those loggers."""
    name: roles.Operation[str | None] = None
    """Run name given to those loggers. Default: the name of output_dir."""
    offline: roles.Operation[bool] = False
    """Keep wandb and SwanLab offline. They also fall back to that when they have no network or no key."""


class FaultSettings(Settings):
    attempts: roles.Operation[PositiveInt] = 3
    """Attempts per episode: after this many simulator faults, the episode is given up."""
    env_timeout: roles.Operation[PositiveFloat] = 300
    """Seconds that a simulator may take to reset or to execute a chunk, before it counts as hung."""
    env_growth_gib: roles.Operation[PositiveFloat] = 3
    """GiB by which an env actor's memory may grow after its first episode, before that counts as a memory leak."""
    restarts: roles.Operation[NonNegativeInt] = 3
    """Maximum consecutive restarts of the ranks from the same checkpoint, after a rank fails."""
    rank_timeout: roles.Operation[PositiveFloat] = 1800
    """Seconds without progress on any rank, before the ranks count as hung."""
    stop_timeout: roles.Operation[PositiveFloat] = 600
    """Seconds from a stop signal to the exit. If updating and saving take longer, the previous checkpoint is kept."""
    disk_timeout: roles.Operation[NonNegativeFloat] = 3600
    """Seconds to wait for disk space for the last checkpoint and the results, if the disk is full."""


class RaySettings(Settings):
    address: roles.Machine[str | None] = None
    """Ray cluster to join, as HOST:PORT or auto. Default: start a private one on loopback."""
    ranks_per_node: roles.Operation[PositiveInt | None] = None
    """Maximum ranks per node of that cluster. Default: as many as fit, on as few nodes as possible."""
    env_nodes: roles.Operation[Literal["rank", "cpu"]] = "rank"
    """Where env actors run on that cluster: rank (on their rank's node) or cpu (on nodes with no GPU and no rank)."""


class Config(Settings):
    # Where its values came from. Only `config/recipe.py` sets and reads these.
    _typed: frozenset[str] | None = None  # the keys that the user set, as opposed to a built-in recipe
    _ppo_kinds: list[str] | None = None  # the kinds of model that the settings of +ppo are for, if not all

    output_dir: roles.Machine[UserPath | None] = None
    """Folder for this run's files. If it holds a run, that is resumed. Default: runs/SUITE-DATE-TIME."""
    allow_changes: roles.Operation[CommaList[str]] = Field(default=[])
    """Keys that may change when a run is resumed, such as [train.lr]."""
    seed: roles.Seed[Annotated[int, Field(ge=0, lt=2**64)]] = 0
    """Seeds the order of training scenes and the sampling. Evaluation does not depend on it."""
    deterministic: roles.Rounding[bool] = False
    """Make episodes bit-identical for any number of envs and ranks, by giving the model one observation at a time."""
    device: roles.Operation[Literal["auto", "cpu", "cuda"]] = "auto"
    """Where the ranks run: cpu, cuda, or auto for cuda if there is a GPU."""
    ranks: roles.Machine[PositiveInt | None] = None
    """Number of policy processes (world size), each with one GPU. Default: all GPUs, or 1 on the CPU."""
    in_process: roles.Operation[bool] = False
    """Run one rank inside the launching process, so that breakpoints work. A fault then ends the job."""
    precision: roles.Acting[Literal["float32", "bf16"] | None] = None
    """float32 or bf16 compute. Trained weights stay float32. Default: bf16 on GPUs, float32 on the CPU."""
    compile: roles.Operation[Literal["auto"] | bool] = "auto"
    """Use torch.compile: true, false, or auto to use it when training a large model on GPUs, if it proves faster."""
    model: ModelSettings = ModelSettings()
    env: EnvSettings
    rollout: RolloutSettings = RolloutSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    critic: CriticSettings = CriticSettings()
    train: TrainSettings = TrainSettings()
    shifts: ShiftSettings = ShiftSettings()
    curriculum: CurriculumSettings = CurriculumSettings()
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

    @model_validator(mode="after")
    def _ratio_has_one_advantage(self) -> "Config":
        if self.algorithm.has_critic and self.critic.level == "action" and self.algorithm.ratio == "chunk":
            raise ValueError("algorithm.ratio=chunk needs one advantage per chunk. Set critic.level=chunk.")
        return self

    @property
    def episodes_per_step(self) -> int:
        """That a training step learns from, if its batch is full."""
        return self.train.episodes if self.algorithm.has_critic else self.train.groups * self.algorithm.group_size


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
