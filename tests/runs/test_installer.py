"""examples/install.sh with the real pip, on a tiny project. The indexes are mocks on loopback."""

import functools
import os
import shutil
import sys
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from helpers import ROOT, fingerprint, need, run

BACKEND = """
import shutil
def build_editable(folder, *_, **__):
    return shutil.copy("project-1-py3-none-any.whl", folder).rpartition("/")[2]
"""


def write_wheel(folder, name, version, requires=(), files=()):
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = dict(files) | {
        f"{stem}.dist-info/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {other}" for other in requires)]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
        wheel.writestr(f"{stem}.dist-info/RECORD", "".join(f"{file},,\n" for file in files))


def publish_torch(index, version, cuda):
    """As in the real ones, NVIDIA's packages for CUDA 12 and 13 hold a file of the same name."""
    nccl = [f"nvidia-nccl-cu{cuda[:2]}"] if cuda else []
    files = {"torch/__init__.py": "", "torch/version.py": f"cuda = {cuda!r}"}
    write_wheel(index / "torch", "torch", version, nccl, files)
    write_wheel(index / "torchvision", "torchvision", version, [f"torch=={version.partition('+')[0]}"])
    for name in nccl:
        write_wheel(index / name, name, "1", files={"nvidia/libnccl.so": name})


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    root = tmp_path_factory.mktemp("indexes")
    publish_torch(root / "pypi", "2.14.1", "13.0")
    write_wheel(root / "pypi/mujoco", "mujoco", "3.3.2")
    write_wheel(root / "pypi/uv", "uv", "1")  # the test that needs the program links to the real one
    for version in ("1", "2"):
        write_wheel(root / "pypi/library", "library", version)
    for version in ("2.11.0", "2.14.1"):
        publish_torch(root / "cu126", f"{version}+cu126", "12.6")
    publish_torch(root / "cu128", "2.11.0+cu128", "12.8")
    publish_torch(root / "cpu", "2.14.1+cpu", None)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Machine:
    """A checkout, and a PATH that has only the shell's tools and those that a test adds."""

    def __init__(self, folder, indexes):
        self.checkout, self.tools, self.venv = folder / "my checkout", folder / "bin", folder / "my checkout/.venv"
        for name in ("examples/install.sh", "vla_rl/machine/torch_build.py"):
            (self.checkout / name).parent.mkdir(parents=True)
            shutil.copy(ROOT / name, self.checkout / name)
        (self.checkout / "backend.py").write_text(BACKEND)
        self.require("torch>=2.11", "torchvision")
        self.tools.mkdir()
        for name in ("bash", "cat", "cmp", "dirname", "grep", "ln", "mkdir", "realpath", "rm", "sed", "tail"):
            (self.tools / name).symlink_to(shutil.which(name))
        self.env = {name: "" for name in os.environ if name.startswith(("PIP_", "TORCH_"))}
        self.env |= {"PATH": self.tools, "PYTHON": sys.executable, "VENV": "", "CONSTRAINTS": ""}
        self.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1", "TORCH_INDEX": indexes}
        self.env |= dict.fromkeys(("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"), f"{indexes}/pypi")

    def require(self, *requirements):
        write_wheel(self.checkout, "project", "1", requirements)
        settings = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
        (self.checkout / "pyproject.toml").write_text(f"# {requirements}\n{settings}")

    def add_tool(self, name, script):
        (self.tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.tools / name).chmod(0o755)

    def install(self, *extras, gpu=None, code=0, **env):
        self.add_tool("nvidia-smi", f"echo '{gpu}, GPU-a'" if gpu else "exit 9")
        done = run(self.checkout / "examples/install.sh", *extras, env=self.env | env, code=code)
        return done.stdout + done.stderr

    def torch(self):
        """The version that torch and torchvision share, and the one package of NVIDIA's."""
        [packages] = self.venv.glob("lib/*/site-packages")
        versions = dict(folder.stem.split("-") for folder in packages.glob("*.dist-info"))
        assert versions["torch"] == versions["torchvision"]
        nccl = [name.replace("_", "-") for name in versions if name.startswith("nvidia")]
        assert nccl == [file.read_text() for file in packages.glob("nvidia/libnccl.so")]
        return versions["torch"]


@pytest.fixture
def machine(tmp_path, indexes):
    return Machine(tmp_path, indexes)


H100, RTX_5090 = "9.0, 535.104.05, NVIDIA H100", "12.0, 570.86.10, NVIDIA GeForce RTX 5090"


def test_the_build_follows_the_driver_until_one_is_chosen(machine):
    machine.install()
    assert machine.torch() == "2.14.1"
    machine.install(gpu=RTX_5090)
    assert machine.torch() == "2.11.0+cu128"  # although pip's extra index has a newer one
    assert machine.install(gpu=H100) == machine.install() == ""  # it fits that driver too; and on a login node

    machine.require("torch>=2.14", "torchvision")
    assert "conflicting dependencies" in machine.install(code=1)
    machine.require("torch>=2.11", "torchvision")
    assert "TORCH_INDEX" in machine.install(TORCH_BUILD="cu130", code=1)  # this index lacks it
    assert machine.torch() == "2.11.0+cu128"

    machine.install(TORCH_BUILD="cpu")
    machine.install(gpu=H100)
    assert machine.torch() == "2.14.1+cpu"
    machine.install(gpu=H100, TORCH_BUILD="auto")
    assert machine.torch() == "2.14.1+cu126"


def test_an_old_python_is_replaced_by_condas_and_constraints_hold(machine, tmp_path):
    machine.add_tool("python3", "exit 1")
    machine.add_tool("uv", "exit 1")  # as without a route to its downloads
    create = f'mkdir -p "$5/bin" && ln -s "{Path(sys.executable).resolve()}" "$5/bin/python"'
    machine.add_tool("conda", f'echo "$@" && {create}')
    (constraints := tmp_path / "my constraints").write_text("torch==2.11\n")
    machine.venv = tmp_path / "other venv"
    output = machine.install(PYTHON="", TORCH_BUILD="cu126", CONSTRAINTS=constraints, VENV=machine.venv)
    assert "--override-channels --channel conda-forge python=3.12" in output
    assert machine.torch() == "2.11.0+cu126"


def test_uv_follows_pips_settings_and_keeps_the_build_of_torch(machine, tmp_path):
    uv = Path(sys.executable).with_name("uv")
    need(uv.exists(), "uv is not installed; tests/run.sh installs it")
    (machine.venv / "bin").mkdir(parents=True)
    (machine.venv / "bin/uv").symlink_to(uv)
    (constraints := tmp_path / "constraints").write_text("library<2\n")
    machine.require("torch>=2.11", "torchvision", "library")
    machine.install(INSTALLER="uv", TORCH_BUILD="cu128", PIP_CONSTRAINT=constraints, UV_CACHE_DIR=tmp_path / "cache")
    assert machine.torch() == "2.11.0+cu128"
    [library] = machine.venv.glob("lib/*/site-packages/library-*")
    assert library.name == "library-1.dist-info" and (library / "INSTALLER").read_text() == "uv"


@pytest.mark.parametrize(
    ("extras", "env", "message"),
    [
        ("", {"TORCH_BUILD": "cu121"}, "Choose auto, cu126, cu128, cu130 or cpu"),
        ("", {"INSTALLER": "conda"}, "Choose pip or uv"),
        ("", {"PYTHON": "python3"}, "PYTHON=python3 is not Python 3.11 or newer"),
        ("", {"PYTHON": ""}, "install uv or conda"),
        ("data,libero", {}, "needs make and a C++ compiler"),
    ],
)
def test_what_is_missing_is_named_and_nothing_changes(machine, extras, env, message):
    machine.add_tool("python3", "exit 1")
    before = fingerprint(machine.checkout)
    assert message in machine.install(extras, code=2, **env)
    assert fingerprint(machine.checkout) == before and not machine.venv.exists()
