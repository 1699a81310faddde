"""What a process may use: cgroups from made-up trees, and real masks and limits on a child."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import python
from vla_rl.machine.host import Machine, object_store_bytes

GIB, MIB = 2**30, 2**20
V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


@pytest.fixture(autouse=True, scope="module")
def large_host():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: range(64))
        yield


def machine(root, cgroup, mounts, files):
    proc = {"self/cgroup": cgroup, "self/mountinfo": mounts, "meminfo": f"MemFree: 1 kB\nMemAvailable: {500 * MIB} kB"}
    named = {f"proc/{k}": v for k, v in proc.items()} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in named.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return Machine.read(root)


def test_slurm_on_cgroup_v2(tmp_path):
    files = {
        "job/cpu.max": "450000 100000",
        "job/memory.max": 32 * GIB,
        "job/memory.current": 30 * GIB,
        "job/memory.stat": f"file {25 * GIB}\nshmem {5 * GIB}\nactive_file {8 * GIB}\ninactive_file {12 * GIB}",
        "job/step/pids.max": 500,
        "job/step/pids.current": 120,
        "job/step/task/cpu.max": "max 100000",
        "job/step/task/memory.max": "max",
        "job/step/task/memory.current": GIB,
        "job/step/task/pids.max": "max",
        "other_job/cpu.max": "100000 100000",
    }
    found = machine(tmp_path, "0::/job/step/task", V2, files)
    assert found.cores == (4, "the cgroup's CPU quota")
    assert found.free_memory == (22 * GIB, "within the cgroup's limit")
    assert found.threads_left == (380, "the cgroup's pids.max")


def test_a_container_on_cgroup_v1_has_only_its_own_part_mounted(tmp_path):
    names = ("cpuset", "cpu,cpuacct", "memory")
    cgroup = "\n".join(f"{i}:{name}:/my docker/inner" for i, name in enumerate(names, 1)) + "\n0::/"
    mounts = "\n".join(rf"1 2 0:3 /my\040docker /sys/fs/cgroup/{name} ro - cgroup cgroup rw,{name}" for name in names)
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": 50000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/inner/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/inner/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/inner/memory.limit_in_bytes": 8 * GIB,
        "memory/inner/memory.usage_in_bytes": 6 * GIB,
        "memory/inner/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB}",
    }
    found = machine(tmp_path, cgroup, mounts, files)
    assert (found.cores.amount, found.free_memory.amount) == (1, 3 * GIB)


@pytest.mark.parametrize(("cgroup", "mounts"), [("", ""), ("0::/../elsewhere", V2), ("0::/gone", "nonsense")])
def test_cgroups_that_are_not_ours_or_cannot_be_read_limit_nothing(tmp_path, cgroup, mounts):
    found = machine(tmp_path, cgroup, mounts, {"cpu.max": "100000 100000"})
    assert found.cores == (64, "the affinity mask") and found.free_memory == (500 * GIB, "on the host")


@given(st.lists(st.tuples(st.none() | st.integers(1, 999), st.integers(0, 999)), min_size=1, max_size=5))
def test_the_tightest_ancestor_binds(levels):
    files = {}
    for depth, (limit, used) in enumerate(levels):
        files["a/" * depth + "memory.max"] = "max" if limit is None else limit * GIB
        files["a/" * depth + "memory.current"] = used * GIB
    with tempfile.TemporaryDirectory() as root:
        found = machine(Path(root), "0::/" + "a/" * (len(levels) - 1), V2, files)
    assert found.free_memory.amount == GIB * min([500, *(max(limit - used, 0) for limit, used in levels if limit)])


def test_a_real_affinity_mask_and_real_limits():
    python("""
import os, resource, threading
from vla_rl.machine.hardware import Hardware
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))
assert (Hardware.of_this_machine().cores, Hardware.of_this_machine().machine.open_files) == (1, 200)

if os.getuid() == 0:  # root is exempt from ulimit -u
    os.setuid(54321)
for _ in range(20):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
resource.setrlimit(resource.RLIMIT_NPROC, (50, 50))
left, source = Hardware.of_this_machine().machine.threads_left
assert left <= 50 - 21 and "ulimit -u" in source, (left, source)
""")


@pytest.mark.parametrize(("free", "store"), [(8 * GIB, 512 * MIB), (400 * MIB, 200 * MIB), (64 * MIB, 80 * MIB)])
def test_the_object_store_shrinks_to_fit(free, store):
    assert object_store_bytes(free) == store
