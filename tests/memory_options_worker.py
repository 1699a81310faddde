"""What each rank of tests/model/test_memory_options.py does."""

import numpy as np
import torch
import torch.distributed as dist
from ranks_worker import serve
from torch.distributed.tensor import DTensor

from vla_rl.checkpoints import lora  # noqa: F401  (peft, before the ranks fork)
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.checkpoints.shards import restore_optimizer
from vla_rl.config.recipe import config_from, dotted
from vla_rl.episode import Chunk, Trajectory
from vla_rl.learner import offload
from vla_rl.learner.imitation import Imitation
from vla_rl.learner.micro_batch_size import probe_micro_batch
from vla_rl.learner.rollout.records import RecordStore, Spilled
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.learner.update import Update
from vla_rl.platforms import Observation
from vla_rl.sampling import Sampling

offload._BATCH_NUMBERS = 50_000  # so that a tiny model's step has several parts too


def observations(platform, seed, count):
    rng, size = np.random.default_rng(seed), platform.image_size
    return [
        Observation(
            rng.integers(256, size=(1, size, size, 3), dtype=np.uint8),
            rng.uniform(0, 0.03, platform.proprio_size),
            "pick up the red block" + " and stack" * (i % 2),
        )
        for i in range(count)
    ]


def own_episodes(policy, step, store):
    """Three of uneven lengths, so that one of two ranks runs out of work."""
    episodes = []
    for i in range(dist.get_rank(), 3, dist.get_world_size()):
        rng = np.random.default_rng([step, i])
        decisions = policy.decide(
            observations(policy.platform, [step, i], i + 1), [rng] * (i + 1), Sampling(temperature=1.6)
        )
        chunks = [Chunk(store.keep(i, d.record), d.logprobs, 0.0, policy.platform.chunk_length) for d in decisions]
        episodes.append((Trajectory(None, chunks), [1.0, -0.7, 0.4][i]))
    return episodes


def run_case(case, device):
    config = config_from({"env.suite": "tabletop", "precision": "float32"} | case["settings"])
    checkpoint = open_checkpoint(config.model)
    config = config_from(dotted(config) | {f"model.{key}": value for key, value in checkpoint.settings})
    torch.manual_seed(dist.get_rank())  # the adapter must not depend on it
    sharded = ShardedPolicy(checkpoint.load(), device, config.precision, config.memory)
    policy, found = sharded.policy, {"vision passes": 0, "layer passes": 0, "spilled": 0}
    learner = Imitation(sharded, config) if case.get("sft") else Update(sharded, config, checkpoint)
    if case.get("resume"):
        on_host = config.memory.offload != "none"
        restore_optimizer(learner.optimizer, policy.module, checkpoint.folder / "resume", on_host)
    if case.get("probe"):
        last_has_no_memory = (dist.get_rank() == dist.get_world_size() - 1) << 60
        found["probed"] = [probe_micro_batch(sharded, reserved, 6) for reserved in (0, last_has_no_memory)]

    def counter(name):
        return lambda *_: found.update({name: found[name] + torch.is_grad_enabled()})

    if hasattr(policy.module, "vision_backbone"):
        policy.module.vision_backbone.register_forward_pre_hook(counter("vision passes"))
        policy.module.language_model.model.layers[0].mlp.register_forward_pre_hook(counter("layer passes"))
    for step in case.get("steps", [0, 1]):
        if case.get("sft"):
            learner(step, [(seen, np.full((4, 4), 0.01)) for seen in observations(policy.platform, 0, 2)])
            continue
        sharded.gather()
        episodes = own_episodes(policy, step, RecordStore(config.memory.trajectory_gib))
        found["spilled"] += sum(isinstance(c.record, Spilled) for episode, _ in episodes for c in episode.chunks)
        found["measures"] = learner([episodes])

    sharded.gather()
    decisions = policy.decide(observations(policy.platform, 9, 2))
    found["records"], found["acted"] = [d.record for d in decisions], np.stack([d.logprobs for d in decisions])
    sharded.reshard()
    with torch.no_grad():
        if sharded.adapter:
            with sharded.adapter.switched_off():
                found["without adapter"] = policy.evaluate(found["records"], Sampling()).logprobs.cpu()
        found["logprobs"] = policy.evaluate(found["records"], Sampling()).logprobs.cpu()
    sharded.reshard()
    named = {name: weight.detach() for name, weight in policy.module.named_parameters()}
    found["sharded"] = {name: w.to_local().numel() for name, w in named.items() if isinstance(w, DTensor)}
    found["weights"] = {n: (w.to(device).full_tensor() if n in found["sharded"] else w).cpu() for n, w in named.items()}
    if folder := case.get("save"):
        (folder / "resume").mkdir(parents=True, exist_ok=True)
        assert not sharded.save(folder, learner.optimizer).error
        if dist.get_rank() == 0:  # as the driver does
            checkpoint.write_record(folder, {}, checkpoint.as_base(checkpoint.sha256()) if sharded.adapter else None)
        dist.barrier()
    return found


if __name__ == "__main__":
    serve(run_case)
