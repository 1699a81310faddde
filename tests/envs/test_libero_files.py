"""LIBERO's files are data: none runs code, and each has its limits."""

import math
import os
import pickle
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import PLUGINS, python
from vla_rl import InputError
from vla_rl.envs.libero import benchmark
from vla_rl.envs.libero.angles import read_angle
from vla_rl.envs.libero.assets import digest_assets, find_assets
from vla_rl.envs.libero.simulation import Simulation
from vla_rl.envs.libero.tasks import Task, find_tasks
from vla_rl.envs.libero.upstream import import_environment, import_libero, without_eval
from vla_rl.utils import limits

pytestmark = pytest.mark.usefixtures("libero")
POINTER = "version https://git-lfs.github.com/spec/v1\n"
OWN = (PLUGINS / "bowl_on_plate.bddl").read_text()


def turned(angles):
    return OWN.replace("(near ", f"(near (:yaw_rotation (({angles}))) ")


@pytest.fixture
def parse():
    import_libero(find_assets())
    return sys.modules["libero.libero.envs.bddl_utils"].robosuite_parse_problem


def test_code_in_a_bddl_file_is_not_run(tmp_path, monkeypatch, parse):
    marker, file = tmp_path / "ran", tmp_path / "mine.bddl"
    tripwire = type("Tripwire", (), {"touch": property(lambda _: marker.touch())})
    monkeypatch.setitem(sys.modules, "tripwire", tripwire())
    file.write_text(turned('0 sys.modules["tripwire"].touch'))
    with pytest.raises(InputError, match=r"mine\.bddl has .*tripwire.* Write radians"):
        find_tasks("libero_goal", file)
    with pytest.raises(InputError, match=r"^mine\.bddl has .*tripwire"):  # even if that check missed it
        Simulation(Task("mine", "", file.read_text()), find_assets())
    assert not marker.exists()
    parse(file)  # as LIBERO would, left alone
    assert marker.exists()


def test_all_130_stock_files_are_accepted_and_parse_as_before(parse):
    files = [benchmark.bddl_file(suite, name) for suite in benchmark.HORIZONS for name in benchmark.task_names(suite)]
    assert len(files) == 130
    for file in files:
        assert find_tasks("libero_goal", file)[0].bddl == file.read_text()
        with without_eval(file.name):
            guarded = parse(file)
        assert guarded == parse(file)


@given(st.floats(-10, 10), st.integers(1, 8))
def test_angles_are_numbers_or_arithmetic_on_pi(number, parts):
    assert read_angle(repr(number), "f") == number
    assert read_angle(f"-np.pi/{parts}+2*pi-{abs(number)!r}", "f") == -math.pi / parts + 2 * math.pi - abs(number)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((turned(f"0 {angle}"), "Write radians") for angle in ("9**9**9", "1/0", "1e999", "90°", "-" * 5000 + "1")),
        (turned("(" * 40 + ")" * 40), "limit of 32 levels"),
        (f")({OWN}", "not open"),
        (OWN + " " * limits.BDDL_BYTES, "limit of 262,144 bytes"),
        (POINTER, "Git LFS pointer"),
    ],
    ids=range(9),
)
def test_bad_bddl_files(tmp_path, text, cause):
    (tmp_path / "mine.bddl").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=f"mine.bddl.*{cause}"):
        find_tasks("libero_goal", tmp_path)


def test_bad_bddl_folders(tmp_path, monkeypatch):
    (tmp_path / "a.bddl").write_text(turned("-PI/2 pi"))
    assert len(find_tasks("libero_goal", tmp_path)) == 1
    os.mkfifo(tmp_path / "b.bddl")
    with pytest.raises(InputError, match=r"b\.bddl is not a regular file"):
        find_tasks("libero_goal", tmp_path)
    for limit, unit in (("BDDL_FOLDER_BYTES", "bytes of BDDL"), ("BDDL_FILES", "BDDL files")):
        monkeypatch.setattr(limits, limit, 1)
        with pytest.raises(InputError, match=f"limit of 1 {unit}"):
            find_tasks("libero_goal", tmp_path)


def test_stored_initial_states_are_never_unpickled(tmp_path, monkeypatch):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    file = tmp_path / "init_files" / "suite" / "task.pruned_init"
    file.parent.mkdir(parents=True)
    monkeypatch.setattr(benchmark, "package_folder", lambda: tmp_path)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Payload()))
    for content, cause in [
        (file.read_bytes(), "Reinstall hf-libero"),
        (pickle.dumps(Payload()), "Reinstall hf-libero"),
        (POINTER.encode(), "Git LFS pointer"),
    ]:
        file.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            benchmark.initial_states("suite", "task")
    assert not (tmp_path / "ran").exists()


def test_assets_that_were_cloned_without_git_lfs_are_named(tmp_path):
    for file in filter(Path.is_file, (real := find_assets()).rglob("*")):
        copy = tmp_path / file.relative_to(real)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.read_bytes() if file.suffix == ".xml" else POINTER.encode())
    with pytest.raises(InputError, match="Git LFS pointer"):
        Simulation(find_tasks("libero_goal", None)[7], tmp_path)


def test_an_actor_that_has_the_variables_adds_none(tmp_path):
    source = """
import sys
from vla_rl.envs.libero.upstream import import_libero
sys.addaudithook(lambda event, given: print(given[0].decode()) if event in ("os.putenv", "os.unsetenv") else None)
import_libero(".")
"""
    given = import_environment() | {"HOME": tmp_path, "MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "egl"}
    written = set(python(source, env=given).stdout.split())
    assert "MUJOCO_GL" in written  # by robosuite, which shows that writes are seen
    assert written <= given.keys() - {"LIBERO_CONFIG_PATH", "MPLCONFIGDIR"}


def test_the_assets_count_by_their_content_and_not_by_their_place(tmp_path):
    def digest(name, colour):
        (tmp_path / name / "textures").mkdir(parents=True)
        (tmp_path / name / "textures" / "floor.png").write_text(colour)
        (tmp_path / name / "textures" / "notes.txt").write_text(name)
        return digest_assets(tmp_path / name)

    assert digest("here", "grey") == digest("there", "grey") != digest("edited", "blue")
