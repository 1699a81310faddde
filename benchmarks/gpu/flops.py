"""The FLOPs that a model needs, and those that a GPU offers."""

from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from vla_rl.checkpoints.lora import Adapter
from vla_rl.models.openvla_oft.modeling import OpenVLAOFT
from vla_rl.platforms import Observation

# Dense bf16 with float32 sums, by a part of the GPU's name. The first that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_PEAK_TFLOPS |= {"H800 PCIe": 756, "H800": 989, "A100": 312, "A800": 312, "RTX 4090": 165, "RTX 5090": 210}


def peak_tflops(gpu: str) -> float | None:
    return next((tflops for name, tflops in _PEAK_TFLOPS.items() if f"{name} " in f"{gpu} ".replace("-", " ")), None)


def model_flops(policy: Any, observation: Observation) -> dict[str, int]:
    """The matrix products of acting on one observation, and of the update's forward and backward pass on it.

    They are counted on a copy without weights. Neither recomputed activations nor LoRA's own products count.
    """
    with torch.device("meta"):
        model = OpenVLAOFT(policy.module.config)
    if adapted := Adapter(policy).layers:
        model.requires_grad_(False)
        for name in adapted:  # gradients still flow back to each of them
            model.get_submodule(name).register_forward_hook(lambda _layer, _inputs, output: output.requires_grad_())
    inputs = policy.processor([observation], torch.device("meta"))
    with FlopCounterMode(display=False) as counter:
        logits = model(**inputs).logits
        forward = counter.get_total_flops()
        logits.sum().backward()
    return {"acting": forward, "update": counter.get_total_flops()}
