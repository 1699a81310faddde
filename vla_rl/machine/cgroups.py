"""The limits of our cgroups, v1 or v2. Any ancestor may hold the tightest: SLURM nests several."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_NO_LIMIT = 1 << 62  # v1 has no "max", and shows a number near 2**63


def cpu_quotas(root: Path) -> Iterator[float]:
    """In cores."""
    for folder in _folders(root, "cpu"):
        v1 = f"{_text(folder / 'cpu.cfs_quota_us')} {_text(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (_text(folder / "cpu.max") or v1).partition(" ")
        if quota.isdecimal() and period.isdecimal():
            yield int(quota) / int(period)


def memory_left(root: Path) -> Iterator[int]:
    """In bytes. Cached files count as free, since the kernel drops them before it kills."""
    for folder in _folders(root, "memory"):
        stat = {name: int(n) for name, n in re.findall(r"^(\w+) (\d+)$", _text(folder / "memory.stat"), re.M)}
        if (used := _number(folder / "memory.current")) is not None:
            limits, caches = ["memory.max", "memory.high"], ["active_file", "inactive_file", "slab_reclaimable"]
        else:
            used = _number(folder / "memory.usage_in_bytes") or 0
            limits, caches = ["memory.limit_in_bytes"], ["total_active_file", "total_inactive_file"]
        held = max(used - sum(stat.get(name, 0) for name in caches), 0)
        yield from (max(limit - held, 0) for name in limits if (limit := _number(folder / name)) is not None)


def tasks_left(root: Path) -> Iterator[int]:
    """Threads count as tasks."""
    for folder in _folders(root, "pids"):
        if (limit := _number(folder / "pids.max")) is not None:
            yield max(limit - (_number(folder / "pids.current") or 0), 0)


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup and each of its ancestors that is mounted, in the hierarchies that may have this controller."""
    own = {}
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", _text(root / "proc/self/cgroup"), re.M):
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = re.findall(
        r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", _text(root / "proc/self/mountinfo"), re.M
    )
    for top, point, kind, options in mounts:
        if kind not in own or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container has only its own part of the tree mounted.
        if own[kind].is_relative_to(_unescape(top)):
            below = own[kind].relative_to(_unescape(top))
            if ".." not in below.parts:
                yield from (root / _unescape(point).lstrip("/") / part for part in (below, *below.parents))


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _number(file: Path) -> int | None:
    text = _text(file)
    return int(text) if text.isdecimal() and int(text) < _NO_LIMIT else None


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
