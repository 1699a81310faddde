"""Installs the build of torch that this machine's NVIDIA driver and GPUs can run, or the one that you name."""

# examples/install.sh runs this file in an empty environment, so it imports only the standard library.
import argparse
import importlib.metadata
import importlib.util
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

BUILDS = ("cu130", "cu126", "cu128", "cpu")  # in order of preference: cu128 ends at torch 2.11
_ON_PYPI = "cu130"
_INDEX = "https://download.pytorch.org/whl"
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version: a driver runs all of its minor versions
_TORCH_PACKAGES = re.compile(r"torch|torchvision|triton|cuda[-_].+|nvidia[-_](?!ml[-_]py).+")
_CHOICE = Path(sys.prefix, "torch-build")


class Gpu(NamedTuple):
    capability: float
    driver: int
    name: str
    uuid: str


def nvidia_smi(*arguments: str) -> str:
    """Its output, which is empty if it is missing or fails."""
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def list_gpus() -> list[Gpu]:
    """All that nvidia-smi shows, whatever CUDA_VISIBLE_DEVICES says."""
    listing = nvidia_smi("--query-gpu=compute_cap,driver_version,name,uuid", "--format=csv,noheader")
    rows = re.findall(r"^(\d+\.\d+), (\d+)[\d.]*, (.+), (\S+)$", listing, re.MULTILINE)
    return [Gpu(float(capability), int(driver), name, uuid) for capability, driver, name, uuid in rows]


def installed_build() -> str | None:
    """Such as cu126, or cpu for any build without CUDA. It does not import torch."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    cuda = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return "cu" + "".join(cuda.split(".")[:2]) if cuda else "cpu"


def mismatch(build: str, gpu: Gpu) -> str | None:
    """Why PyTorch's own wheel of this build cannot run on the GPU."""
    if build == "cpu":
        return "has no CUDA support"
    major, minor = divmod(int(build.removeprefix("cu")), 10)
    if gpu.driver < (oldest := _OLDEST_DRIVER.get(major, 0)):
        return f"needs NVIDIA driver {oldest} or newer, and this machine has {gpu.driver}"
    # CUDA 12.8 added Blackwell, and its builds dropped all that is older than Turing.
    if not (gpu.capability >= 7.5 if (major, minor) >= (12, 8) else 5 <= gpu.capability < 10):
        return f"has no kernels for the {gpu.name} (compute capability {gpu.capability})"
    return None


def best_build(gpus: list[Gpu]) -> str | None:
    """One for all the GPUs, or else for the newest, since an old one may only drive a screen."""
    candidates = ((build, wanted) for wanted in (gpus, [max(gpus)]) for build in BUILDS)
    return next((build for build, wanted in candidates if not any(mismatch(build, gpu) for gpu in wanted)), None)


def install(build: str, constraints: str | None) -> None:
    """The old build is removed only after the whole new one has been downloaded."""
    index = f"{os.environ.get('TORCH_INDEX', _INDEX).rstrip('/')}/{build}"
    if not os.access(sys.prefix, os.W_OK):
        sys.exit(f"You cannot write to {sys.prefix}. Make an environment of your own with examples/install.sh.")
    print(f"Installing torch and torchvision from {index}.", flush=True)
    _pip("install", "pip>=23.2")  # older ones reject some wheels of that index, for the spelling of their names
    wanted = ["torch", "torchvision", *(["--constraint", constraints] if constraints else [])]
    with tempfile.TemporaryDirectory(prefix="wheels-", dir=sys.prefix) as wheels:  # /tmp is often too small
        # These replace any other source in pip's configuration, where a newer torch of another build would win.
        only_there = {"PIP_EXTRA_INDEX_URL": index, "PIP_FIND_LINKS": Path(wheels).as_uri()}
        _pip("download", "--index-url", index, "--dest", wheels, *wanted, **only_there)
        # NVIDIA's packages for CUDA 12 and 13 have different names, but write to the same files.
        names = [package.name for package in importlib.metadata.distributions()]
        if old := [name for name in names if name and _TORCH_PACKAGES.fullmatch(name)]:
            _pip("uninstall", "--yes", *old)
        _pip("install", "--no-index", *wanted, **only_there)


def _pip(*arguments: str, **variables: str) -> None:
    command = [sys.executable, "-m", "pip", "-qq", "--disable-pip-version-check", *arguments]
    if subprocess.run(command, env=os.environ | variables).returncode:
        sys.exit(f"`pip {arguments[0]}` failed. If PyTorch's index cannot be reached, set TORCH_INDEX to a mirror.")


def _choose(installed: str | None) -> str | None:
    """None leaves torch as it is, or to PyPI if there is none yet."""
    gpus = list_gpus()
    if not gpus or (installed and not any(mismatch(installed, gpu) for gpu in gpus)):
        return None
    build = best_build(gpus)
    if build is None:
        print(f"No build of torch can use the {max(gpus).name} with driver {gpus[0].driver}.", file=sys.stderr)
    return None if installed is None and build == _ON_PYPI else build


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m vla_rl.machine.torch_build", description=__doc__)
    parser.add_argument("build", nargs="?", choices=("auto", *BUILDS), help="by default the last choice, or auto")
    parser.add_argument("-c", "--constraints", metavar="FILE", help="a constraints file for pip")
    arguments = parser.parse_args()
    choice = arguments.build or (_CHOICE.read_text().strip() if _CHOICE.exists() else "auto")
    installed = installed_build()
    build = _choose(installed) if choice == "auto" else choice
    if build and build != installed:
        install(build, arguments.constraints)
    if choice == "auto":
        _CHOICE.unlink(missing_ok=True)
    else:
        _CHOICE.write_text(choice)


if __name__ == "__main__":
    main()
