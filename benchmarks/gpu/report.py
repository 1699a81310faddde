"""gpu.json, which users send to us. It names no secret, home folder or host."""

import contextlib
import json
import math
import platform
import re
import socket
import subprocess
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu.stage import ROOT, Options
from vla_rl.doctor.report import versions
from vla_rl.machine.gpus import read_gpus
from vla_rl.machine.host import Machine
from vla_rl.utils.disk import write_whole
from vla_rl.utils.failures import without_secrets
from vla_rl.utils.limits import GIB

REPORT = "gpu.json"
FORMAT_VERSION = 1
_MORE_PACKAGES = ("huggingface-hub", "peft", "triton", "nvidia-nccl-cu12", "nvidia-nccl-cu13")  # than the doctor lists


class Report:
    """The file is complete JSON at every moment."""

    def __init__(self, output: Path, stages: Sequence[str], options: Options, scratch: Path) -> None:
        self.file = output / REPORT
        self._folders = {output: "OUTPUT", scratch: "SCRATCH", ROOT: "CHECKOUT", Path.home(): "~"}
        self._stages: dict[str, dict[str, Any]] = {name: {"status": "not run"} for name in stages}
        self._header = {
            "date": datetime.now(UTC).date().isoformat(),
            "commit": _output_of("git", "-C", str(ROOT), "describe", "--always", "--dirty"),
            "options": options._asdict(),
            "hardware": _hardware(),
            "versions": _versions(),
        }

    @property
    def passed(self) -> bool:
        return all(stage["status"] in ("passed", "skipped") for stage in self._stages.values())

    def update(self, stage: str, **fields: Any) -> None:
        if "reason" in fields:  # the errors of a job and of NCCL name their host
            fields["reason"] = re.sub(rf"(?<![\w/-]){re.escape(socket.gethostname())}\b", "HOST", fields["reason"])
        self._stages[stage] |= fields
        content = {"format_version": FORMAT_VERSION, "passed": self.passed, **self._header, "stages": self._stages}
        write_whole(self.file, json.dumps(self._public(content), indent=2) + "\n")

    def _public(self, value: Any) -> Any:
        match value:
            case dict():
                return {key: self._public(item) for key, item in value.items()}
            case list():
                return [self._public(item) for item in value]
            case float():
                return float(f"{value:.5g}") if math.isfinite(value) else str(value)  # JSON has no NaN
            case str():
                return self._without_folders(without_secrets(value))
        return value

    def _without_folders(self, text: str) -> str:
        names = {str(form): name for folder, name in self._folders.items() for form in (folder, folder.resolve())}
        for folder in sorted(names.keys() - {"/"}, key=len, reverse=True):
            text = text.replace(folder, names[folder])
        return text


def _hardware() -> dict[str, Any]:
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    drivers = _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return {
        "gpus": [{"name": gpu.name, "free_gib": gpu.free / GIB, "used_gib": gpu.used / GIB} for gpu in read_gpus()],
        "driver": drivers and drivers.splitlines()[0],
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": Machine.read().cores.amount,
        "memory_gib": psutil.virtual_memory().total / GIB,
        "system": platform.platform(),
    }


def _versions() -> dict[str, str]:
    found = versions()
    for name in _MORE_PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _output_of(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
