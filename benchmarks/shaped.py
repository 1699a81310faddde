"""What the memory benchmarks share: checkpoints of a given size, and a rank without Ray or a simulator."""

import json
import os
import re
import shutil
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.config.recipe import changed, load_config
from vla_rl.episode import Chunk, Trajectory
from vla_rl.models.openvla_oft.configuration import OpenVLAOFTConfig
from vla_rl.models.openvla_oft.modeling import OpenVLAOFT
from vla_rl.platforms import Observation
from vla_rl.sampling import Sampling

SHIPPED = Path(__file__).parent.parent / "envs" / "tabletop" / "checkpoint"
GIB = 1 << 30
_SETTINGS = {"kind": "openvla_oft", "attention": "bidirectional", "stop_token": True, "num_images": 1}


def _scaled(hidden: int, layers: int, vision: int, depth: int) -> dict:
    """OpenVLA's proportions, with 64 patches per image."""
    llama = {"hidden_size": hidden, "intermediate_size": hidden * 43 // 16, "num_hidden_layers": layers}
    tower = {"embed_dim": vision, "depth": depth, "num_heads": vision // 32, "patch_size": 28}
    return {
        "text_config": llama | {"num_attention_heads": hidden // 64, "vocab_size": 2048, "pad_token_id": 3},
        "timm_model_kwargs": [tower, tower],
    }


def _with_real_vocabulary(shape: dict) -> dict:
    return shape | {"text_config": shape["text_config"] | {"vocab_size": 32064, "pad_token_id": 32000}}


SHAPES = {
    "tiny": _scaled(64, 2, 32, 2),
    "small": _scaled(384, 6, 128, 4),
    "small-32k": _with_real_vocabulary(_scaled(384, 6, 128, 4)),
    "medium": _scaled(512, 8, 160, 6),
    "large": _scaled(640, 10, 192, 8),
    "7b": {},
    # The 7B's blocks, but a quarter as many of each kind. So one GPU of 80 GB can train all the weights.
    "7b-quarter": {"text_config": {"num_hidden_layers": 8}, "timm_model_kwargs": [{"depth": 7}, {"depth": 7}]},
    # Just enough of them to compile every graph that the 7B needs.
    "7b-blocks": {"text_config": {"num_hidden_layers": 3}, "timm_model_kwargs": [{"depth": 3}, {"depth": 3}]},
}


def write_checkpoint(folder: Path, shape: str, sparse: bool = False) -> None:
    """In bf16, with one block of random numbers repeated. A sparse file has zeros, and takes no disk space."""
    config = OpenVLAOFTConfig(**SHAPES[shape])
    with torch.device("meta"):
        tensors = OpenVLAOFT(config).bfloat16().state_dict()
    entries, size = {}, 0
    for name, tensor in tensors.items():
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [size, size + tensor.nbytes]}
        size += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    noise = (0.02 * torch.randn(1_000_003)).bfloat16().view(torch.uint8).numpy().tobytes()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _ in range(0, 0 if sparse else size, len(noise)):
            file.write(noise)
        file.truncate(8 + len(header) + size)
    config_files = {
        "vla_rl.json": {"format_version": 1, **_SETTINGS},
        "config.json": {"model_type": "openvla", "timm_model_ids": config.timm_model_ids, **SHAPES[shape]},
        "dataset_statistics.json": {"libero_spatial": {"action": {"q01": [-1] * 7, "q99": [1] * 7}}},
    }
    for name, content in config_files.items():
        (folder / name).write_text(json.dumps(content))
    shutil.copy(SHIPPED / "tokenizer.json", folder)


def open_job(folder: Path, recipe: str, settings: list[str]):
    """The config, filled in as the driver would, and the checkpoint."""
    config = load_config(recipe, [f"model.path={folder}", "rollout.envs_per_actor=1", *settings])
    checkpoint = open_checkpoint(config.model)
    return changed(config, {f"model.{key}": value for key, value in checkpoint.settings}), checkpoint


def roll_out(policy, envs: int, chunks: int, keep=lambda episode, record: record) -> list[tuple[Trajectory, float]]:
    """One episode per env, on noise, with prompts as long as LIBERO's longest."""
    rng, episodes = np.random.default_rng(0), [Trajectory(None) for _ in range(envs)]
    words = " ".join(["red"] * (32 - len(policy.processor.prompt_ids(""))))
    for _ in range(chunks):
        seen = [Observation(rng.integers(256, size=(1, 224, 224, 3), dtype=np.uint8), None, words) for _ in episodes]
        for i, decision in enumerate(policy.decide(seen, [rng] * envs, Sampling(temperature=1.6))):
            episodes[i].chunks.append(Chunk(keep(i, decision.record), decision.logprobs, 0.0, 8))
    return [(episode, rng.normal()) for episode in episodes]


def on_ranks(work, world: int, scratch: Path, backend: str = "gloo") -> list:
    """`work(rank)` in forks of this process, which saves each the time of importing. Returns their results."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    sys.stdout.flush()
    children = []
    for rank in range(world):
        if child := os.fork():
            children.append(child)
            continue
        try:
            torch.set_num_threads(1)  # makes torch's pool anew, before gloo's threads race to
            store = dist.FileStore(str(scratch / "store"), world)
            dist.init_process_group(backend, store=store, rank=rank, world_size=world)
            (scratch / f"{rank}.json").write_text(json.dumps(work(rank)))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    while children:
        child, failed = os.wait()
        children.remove(child)
        if failed:
            for other in children:
                os.kill(other, 9)
            sys.exit("A rank failed.")
    (scratch / "store").unlink(missing_ok=True)
    return [json.loads((scratch / f"{rank}.json").read_text()) for rank in range(world)]


def status(field: str) -> int:
    """Bytes of this process, such as VmRSS or its peak, VmHWM."""
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10
