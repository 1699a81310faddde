"""What each rank of tests/model/test_update.py does."""

import math

import pytest
import torch
import torch.distributed as dist
from ranks_worker import serve

from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.config.recipe import config_from
from vla_rl.errors import InputError, RunError
from vla_rl.learner import gradients
from vla_rl.learner.micro_batches import finish
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.learner.update import Update

gradients._BUCKET_NUMBERS = 30_000  # so that a tiny model has several buckets too


def on_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def spoil(update, sharded, sound, rank):
    """Updates in which one of rank 0's advantages may be NaN: (steps skipped or the error, whether anything moved)."""

    def state():
        adam = [tensor for moments in update.optimizer.state.values() for tensor in moments.values()]
        return [
            t.detach().to_local().clone() if hasattr(t, "to_local") else t.clone() for t in sharded.parameters + adam
        ]

    spoilt = [(sound[0][0], math.nan), *sound[1:]] if rank == 0 else sound
    update([sound])
    seen = []
    for minibatches in ([spoilt], [sound], [spoilt] * 4, [spoilt]):
        before = state()
        try:
            result = update(minibatches)["skipped"]
        except RunError as error:
            result = str(error)
        seen.append((result, not all(map(torch.equal, before, state()))))
    return seen


def run_out_of_memory(policy, passes, most):
    """In a backward pass of over `most` chunks, after the first, when some of its gradients have been added."""

    def fail(gradient):
        if len(gradient) > most and len(passes) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def watch(_module, _inputs, output):
        if output.requires_grad:
            output.register_hook(fail)

    policy.module.projector.register_forward_hook(watch)


def count_passes(policy):
    evaluate, passes = policy.evaluate, []
    policy.evaluate = lambda records, temperature: (passes.append(len(records)), evaluate(records, temperature))[1]
    return passes


def run_case(case, device):
    rank = dist.get_rank()
    config = config_from({"env.suite": "tabletop", "precision": "float32"} | case["settings"])
    sharded = ShardedPolicy(open_checkpoint(config.model).load(), device, config.precision, config.memory)
    first = config.model.model_copy(update={"path": case.get("first", config.model.path)})
    update = Update(sharded, config, open_checkpoint(first))
    module, passes = sharded.policy.module, count_passes(sharded.policy)
    if "memory_for" in case and rank == 0:
        run_out_of_memory(sharded.policy, passes, case["memory_for"])
    owned = [
        [episode for owner, episode in batch if owner % dist.get_world_size() == rank] for batch in case["batches"]
    ]

    # As in a rollout: gathered, and rank 0 alone acts.
    sharded.gather()
    if rank == 0:
        sharded.policy.act([sharded.filler.record.observation])
    if case.get("spoil"):
        return on_every_rank(spoil(update, sharded, owned[0], rank))
    if case.get("refused"):
        with pytest.raises(InputError) as refusal:
            update(owned)
        return on_every_rank(str(refusal.value))
    if case.get("step"):
        measures = update(owned, case.get("steps_done", 0))
        tensors = dict(module.named_parameters())
    else:
        shares = [update.share(minibatch) for minibatch in owned]
        finish(update.prepare(shares))
        measures = finish(update.accumulate(shares[0]))
        sharded.reshard()
        tensors = {name: parameter.grad for name, parameter in module.named_parameters() if parameter.requires_grad}
    measures |= {"passes": on_every_rank(passes)}
    return measures, {name: tensor.detach().full_tensor().cpu() for name, tensor in tensors.items()}


if __name__ == "__main__":
    serve(run_case)
