"""The entry point of a rank's process. Torch is imported only when it is called, so never in the driver."""

from vla_rl.config.recipe import resolved_from
from vla_rl.learner.interface import RankSetup
from vla_rl.learner.rollout.worker import RolloutWorker
from vla_rl.utils import activity
from vla_rl.utils.importing import without_collecting


def make_rank(setup: RankSetup) -> RolloutWorker:
    kind, config = setup.kind, resolved_from(setup.settings)
    if not kind.has_policy(config):
        return RolloutWorker(setup)
    activity.note("importing torch")
    with without_collecting():
        import torch

        if config.device == "cpu" and not config.in_process:
            # Libraries ask this as they are imported, and some drivers abort a process that has no GPU.
            torch.cuda.is_available = lambda: False
        from vla_rl.learner.rank import Rank
        from vla_rl.learner.training_rank import RLRank, SftRank
    return (RLRank if kind.learns_from_rollouts else SftRank if kind.learns_from_demos else Rank)(setup)
