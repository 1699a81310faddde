"""Writes a 7B checkpoint with random weights, loads it in bf16, and predicts one chunk on the CPU.

Fails unless the peak resident memory is under 18 GB. Needs 15 GB in $TMPDIR, which should be on a disk. With --export,
which needs as much again, it also measures `vla-rl export`. Without bf16 instructions, the one pass takes some ten
minutes of one core.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMIT_GB = 18
SHIPPED = Path(__file__).parent.parent / "envs" / "tabletop" / "checkpoint"


def write(folder: Path) -> None:
    import torch
    from huggingface_hub import split_torch_state_dict_into_shards
    from safetensors.torch import save_file

    from vla_rl.models.openvla_oft.configuration import OpenVLAOFTConfig
    from vla_rl.models.openvla_oft.modeling import OpenVLAOFT

    config = OpenVLAOFTConfig()  # its defaults are the published sizes
    with torch.device("meta"):
        shapes = OpenVLAOFT(config).bfloat16().state_dict()
    split = split_torch_state_dict_into_shards(shapes, max_shard_size="5GB")
    # Sampling 7.5 billion numbers would take minutes, so each tensor is a random slice of one pool.
    pool = (0.02 * torch.randn(2 * max(tensor.numel() for tensor in shapes.values()))).bfloat16()

    def random_like(like: torch.Tensor) -> torch.Tensor:
        start = int(torch.randint(len(pool) // 2, ()))
        return pool[start : start + like.numel()].view(like.shape).clone()

    for file, names in split.filename_to_tensors.items():
        save_file({name: random_like(shapes[name]) for name in names}, folder / file)
    config_files = {
        "config.json": {"model_type": "openvla", "timm_model_ids": config.timm_model_ids},
        "model.safetensors.index.json": {"weight_map": split.tensor_to_filename},
        "dataset_statistics.json": {"random": {"action": {"q01": [-1] * 7, "q99": [1] * 7}}},
    }
    for name, content in config_files.items():
        (folder / name).write_text(json.dumps(content))
    shutil.copy(SHIPPED / "tokenizer.json", folder)
    size = sum(tensor.nbytes for tensor in shapes.values())
    print(f"{len(shapes)} tensors, {size / 2**30:.2f} GiB in {len(split.filename_to_tensors)} shards")


def predict(folder: Path) -> None:
    import numpy as np

    import vla_rl

    policy = vla_rl.load_policy(folder, "libero", preset="simplevla", precision="bf16")
    chunk = policy.predict(
        np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8), "pick up the block"
    )
    assert chunk.shape == (8, 7) and np.isfinite(chunk).all()


def measure(name: str, *arguments: object) -> float:
    """Runs Python in a new process, and returns its peak in GB. Pages of mapped files count."""
    began, process = time.monotonic(), subprocess.Popen([sys.executable, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} ended with {os.waitstatus_to_exitcode(status)}")
    peak = usage.ru_maxrss * 1024 / 1e9
    print(f"{name}: peak {peak:.1f} GB, {time.monotonic() - began:.0f} s", flush=True)
    return peak


def main() -> None:
    stages = {"write": write, "predict": predict}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", action="store_true")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        return stages[arguments.stage[0]](Path(arguments.stage[1]))
    with tempfile.TemporaryDirectory() as folder:
        measure("write", __file__, "--stage", "write", folder)
        peak = measure("load and predict", __file__, "--stage", "predict", folder)
        if arguments.export:
            settings = ("model.preset=simplevla", "model.platform=libero")
            measure("export", "-m", "vla_rl", "export", folder, Path(folder, "export"), *settings)
    if peak >= LIMIT_GB:
        sys.exit(f"The peak is over {LIMIT_GB} GB.")


if __name__ == "__main__":
    main()
