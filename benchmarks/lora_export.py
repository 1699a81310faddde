"""How much of a LoRA run's update its export keeps in bf16: python benchmarks/lora_export.py RUN"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import vla_rl
from vla_rl.checkpoint import MERGED_LORA
from vla_rl.checkpoints.lora import Adapter
from vla_rl.checkpoints.merged_lora import product
from vla_rl.cli import main
from vla_rl.storage.manifest import HASHES


def greedy_actions(path: Path | str) -> np.ndarray:
    policy, rng = vla_rl.load_policy(path, precision="bf16"), np.random.default_rng(0)
    like = policy.blank_observation("pick up the red block")
    frames = rng.integers(256, size=(256, *like.images.shape), dtype=np.uint8)
    return np.stack(policy.predict_batch([like._replace(images=frame) for frame in frames]))


def measure(run: str, export: Path) -> None:
    adapter = Adapter(vla_rl.load_policy(run))
    assert adapter.layers, f"{run} was not trained with LoRA."
    updates, rounded = [], []
    for name, layer in adapter.layers.items():
        weight, update = layer.base_layer.weight.bfloat16().float(), product([adapter.factors(name)])
        updates.append(update.flatten())
        rounded.append(((weight + update).bfloat16().float() - weight).flatten())
    exact, kept = torch.cat(updates), torch.cat(rounded)
    print(f"Merged into bf16 weights, {(kept == 0).float().mean():.0%} of them do not change,")
    print(f"and the update has a relative L2 error of {(kept - exact).norm() / exact.norm():.0%}.")

    assert main(["export", run, str(export)]) == 0
    of_run, with_factors = greedy_actions(run), greedy_actions(export)
    for name in (MERGED_LORA, HASHES):
        (export / name).unlink()
    for name, actions in (("with its factors", with_factors), ("merged alone", greedy_actions(export))):
        print(f"In bf16, the export {name} differs from the run in {(actions != of_run).mean():.1%} of the actions.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure(sys.argv[1], Path(folder) / "export")
