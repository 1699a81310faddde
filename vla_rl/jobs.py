"""The four kinds of job, as planning and the ranks see them. Their loops are in `driver/`."""

from typing import ClassVar

from vla_rl.config.schema import Config


class JobKind:
    """The defaults describe a job that only rolls a policy out."""

    name: ClassVar[str]  # its command
    learns: ClassVar[bool] = False  # it has an optimiser, so its ranks shard the policy
    learns_from_rollouts: ClassVar[bool] = False
    learns_from_demos: ClassVar[bool] = False
    scores: ClassVar[bool] = True  # it writes results and a report. If not, it writes a data set

    def simulates(self, config: Config) -> bool:
        return True

    def has_policy(self, config: Config) -> bool:
        return True

    def uses_expert(self, config: Config) -> bool:
        """Whether it records episodes of the suite's scripted expert."""
        return False

    def from_scratch(self, config: Config) -> bool:
        """Whether the weights start at random, and not as the checkpoint's."""
        return False

    def uses_reference(self, config: Config) -> bool:
        """Whether its loss has a KL term to the policy that the run began from."""
        return False

    def schedule(self, config: Config) -> tuple[int, int]:
        """The number of training steps, and of training steps between checkpoints."""
        return 1, 0


class _Train(JobKind):
    name = "train"
    learns = learns_from_rollouts = True

    def uses_reference(self, config: Config) -> bool:
        return bool(config.algorithm.kl_coef)

    def schedule(self, config: Config) -> tuple[int, int]:
        return config.train.steps, config.train.save_every


class _Sft(JobKind):
    name = "sft"
    learns = learns_from_demos = True

    def simulates(self, config: Config) -> bool:
        return config.sft.evaluate or self.uses_expert(config)

    def uses_expert(self, config: Config) -> bool:
        return config.demos.path is None

    def from_scratch(self, config: Config) -> bool:
        return config.sft.from_scratch

    def schedule(self, config: Config) -> tuple[int, int]:
        return config.sft.steps, config.sft.save_every


class _Eval(JobKind):
    name = "eval"


class _Collect(JobKind):
    name = "collect"
    scores = False

    def has_policy(self, config: Config) -> bool:
        return not self.uses_expert(config)

    def uses_expert(self, config: Config) -> bool:
        return config.collect.source == "expert"


TRAIN, SFT, EVAL, COLLECT = _Train(), _Sft(), _Eval(), _Collect()
KINDS = {kind.name: kind for kind in (TRAIN, SFT, EVAL, COLLECT)}
