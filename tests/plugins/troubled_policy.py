"""The shipped policy, with the fault in its update that $UPDATE_FAULT names."""

import os
import time
from pathlib import Path

import torch

from vla_rl.learner.update import Update
from vla_rl.models.openvla_oft.checkpoint import OFTCheckpoint


class Troubled(OFTCheckpoint):
    def load(self, random_weights=False):
        policy = super().load(random_weights)
        evaluate, run = policy.evaluate, Update.run
        fault, *details = os.environ.get("UPDATE_FAULT", "none").split(":")
        progress = {"step": 0, "weights changed": False}

        def note_progress(update, minibatches, steps_done):
            progress.update({"step": steps_done + 1, "weights changed": False})
            update.optimizer.register_step_post_hook(lambda *_: progress.update({"weights changed": True}))
            return run(update, minibatches, steps_done)

        def troubled(records, sampling):
            if fault == "memory" and progress["step"] == 2 and len(records) > int(details[0]):
                raise torch.OutOfMemoryError("CUDA out of memory")
            if fault == "slow" and (progress["step"] == 2 or details[1] == "True"):
                time.sleep(0.07)
            if fault == "slow" and progress["step"] == 2 and str(progress["weights changed"]) == details[1]:
                Path(details[0]).touch()
            if fault == "temperature":
                sampling = sampling._replace(temperature=2 * sampling.temperature)
            return evaluate(records, sampling)

        policy.evaluate = troubled
        if fault in ("memory", "slow"):
            Update.run = note_progress
        return policy
