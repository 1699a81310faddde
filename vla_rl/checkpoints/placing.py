"""Puts a policy that only acts on its device. One that learns is placed by `learner/sharding.py`."""

import torch

from vla_rl.checkpoints.merged_lora import unmerge_for
from vla_rl.errors import unknown
from vla_rl.policy import DTYPES, Policy, cast


def place(policy: Policy, device: str | torch.device, precision: str) -> None:
    if precision not in DTYPES:
        raise unknown("precision", precision, DTYPES)
    unmerge_for(policy, DTYPES[precision])
    cast(policy.module.modules(), torch.device(device), DTYPES[precision])
