"""Training on a benchmark's shifted tasks, such as LIBERO-Pro's. A score on them then says nothing of robustness."""

from collections.abc import Collection

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.schema import Config
from vla_rl.jobs import JobKind
from vla_rl.suite import Suite

TRAINED_VARIANTS = "trained_variants"  # key in a checkpoint's `trained_with`, if there were any


def trained_variants(
    config: Config, kind: JobKind, suite: Suite, checkpoint: Checkpoint | None, is_trained: bool = True
) -> set[str]:
    """The names of the shifted tasks that the checkpoint had seen, and once it `is_trained`, those of this job."""
    recorded = checkpoint.trained_with().get(TRAINED_VARIANTS) if checkpoint else None
    is_inherited = not (is_trained and kind.from_scratch(config))
    found = set(map(str, recorded)) if is_inherited and isinstance(recorded, list) else set()
    # Without train.tasks, a data set may well be of the original tasks, with `sft` only scored on this suite.
    if is_trained and kind.learns and (kind.learns_from_rollouts or kind.uses_expert(config) or config.train.tasks):
        found |= _variants(suite, suite.select_tasks(config.train.tasks))
    return found


def scores_any(variants: set[str], config: Config, suite: Suite) -> bool:
    return bool(variants and variants & _variants(suite, suite.select_tasks(config.eval.tasks)))


def _variants(suite: Suite, tasks: Collection[int]) -> set[str]:
    return {suite.qualified_name(task) for task in tasks if suite.original(task)}
