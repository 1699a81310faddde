"""Settings that are allowed, but are more often a mistake than not. Results record these warnings."""

from collections.abc import Iterator

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.recipe import dotted
from vla_rl.preflight.plan import Plan
from vla_rl.protocols import simulator
from vla_rl.protocols.naming import name_protocol
from vla_rl.protocols.variants import scores_any, trained_variants
from vla_rl.suite import Suite, held_out_count, open_suite


def find_versions_and_warnings(plan: Plan) -> tuple[dict[str, str], list[str]]:
    """The versions are the simulator's."""
    if not plan.kind.simulates(plan.config):
        return {}, []
    versions, warnings = simulator.describe(plan.config)
    return versions, list(dict.fromkeys([*warnings, *_of_settings(plan, open_suite(plan.config.env))]))


def _of_settings(plan: Plan, suite: Suite) -> Iterator[str]:
    config = plan.config
    if (protocol := name_protocol(config, suite)).departures:
        yield protocol.warning
    validates = plan.kind.learns_from_rollouts and config.eval.held_out and config.eval.every
    if validates and not held_out_count(config, suite):
        yield "The training pool is too small to hold scenes out, so there are no validations."
    if plan.kind.learns_from_demos and config.demos.path and config.shifts.train:
        yield "shifts.train does not change the demonstrations in demos.path. It applies when `collect` records them."
    if plan.kind.scores and scores_any(trained_variants(config, plan.kind, suite, plan.checkpoint), config, suite):
        yield (
            "The policy's training includes shifted tasks that are scored here, so the score does not measure "
            "robustness. Train on the original tasks, or score other tasks than those in train.tasks."
        )
    if plan.checkpoint:
        yield from _of_checkpoint(plan, suite, plan.checkpoint)
    ours, theirs = dict(plan.platform), dict(suite.platform)
    for key in ("gripper_dims", "gripper_open", "gripper_closed", "gripper_binary"):
        if ours[key] != theirs[key]:
            yield f"The platform {ours['name']!r} has {key}={ours[key]}, and the suite's own has {theirs[key]}."


def _of_checkpoint(plan: Plan, suite: Suite, checkpoint: Checkpoint) -> Iterator[str]:
    config, now = plan.config, dotted(plan.config)
    if plan.kind.learns_from_rollouts and config.rollout.noise_correlation and not checkpoint.base.correlates_noise:
        yield f"rollout.noise_correlation has no effect on models of kind {config.model.kind!r}."
    for member in suite.members:
        horizon = member.protocols().get(checkpoint.protocol or "", {}).get("env.max_steps")
        if horizon not in (None, member.max_steps):
            cause = f"those of this checkpoint have env.max_steps={horizon}, and this run has {member.max_steps}"
            yield f"Not comparable with published scores: {cause}."
    for key, value in checkpoint.trained_with().items():
        if now.get(key, value) != value:
            yield f"The checkpoint was trained with {key}={value}, and this run has {now[key]}."
