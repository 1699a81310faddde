"""What users supply is refused past its limit, by name, and real files are far inside."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT, SHARED, need
from vla_rl import InputError
from vla_rl.config import plugins
from vla_rl.config.files import read_json, read_keys, read_yaml
from vla_rl.config.recipe import load_config
from vla_rl.envs.robotwin.seeds import read_seeds
from vla_rl.platforms import find_platform
from vla_rl.utils import limits
from vla_rl.utils.disk import write_whole

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
READERS = {
    "recipe.yaml": (lambda file: load_config(str(file)), limits.YAML_BYTES),
    "platform.yaml": (lambda file: find_platform(str(file)), limits.YAML_BYTES),
    "robot.yml": (read_yaml, limits.YAML_BYTES),
    "config.json": (read_json, limits.JSON_BYTES),
    "seeds.json": (lambda file: read_seeds(file, "lift_pot"), limits.JSON_BYTES),
}
DOUBLINGS = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(28))


@pytest.mark.parametrize("name", READERS)
def test_pointers_huge_files_pipes_and_devices_are_named(tmp_path, name):
    (read, most), file = READERS[name], tmp_path / name
    file.write_text(POINTER)
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        read(file)
    file.write_text("")
    os.truncate(file, most + 1)
    with pytest.raises(InputError, match=f"{name} is past the limit of {most:,} bytes"):
        read(file)
    for make in (os.mkfifo, lambda path: path.symlink_to("/dev/zero")):
        file.unlink()
        make(file)
        with pytest.raises(InputError, match="not a regular file"):
            read(file)


def test_a_plugin_that_is_a_pointer(tmp_path):
    (tmp_path / "mine.py").write_text(POINTER)
    with pytest.raises(InputError, match="Git LFS pointer"):
        plugins.load("suite", f"{tmp_path / 'mine.py'}:Suite")


def test_the_size_limit_is_exact_and_holds_for_a_file_that_understates_its_size(tmp_path):
    (tmp_path / "ten").write_bytes(b"x" * 10)
    assert limits.read_limited(tmp_path / "ten", 10) == b"x" * 10
    for file in (tmp_path / "ten", Path("/proc/self/status")):
        with pytest.raises(InputError, match="limit of 9 bytes"):
            limits.read_limited(file, 9)


@pytest.mark.parametrize("read", [read_yaml, read_json])
def test_nesting_is_taken_up_to_its_limit(tmp_path, read):
    def nested(levels):
        (tmp_path / "deep").write_text('{"a": ' + "[" * (levels - 1) + "1" + "]" * (levels - 1) + "}")
        return tmp_path / "deep"

    assert read(nested(limits.NESTING)) == json.loads(nested(limits.NESTING).read_text())
    for levels in (limits.NESTING + 1, 100_000):
        with pytest.raises(InputError, match="limit of 32 levels"):
            read(nested(levels))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (DOUBLINGS, "aliases expanded, is past the limit of 262,144 bytes"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 100}]", "aliases expanded"),
        ("a: &a [*a]", "limit of 32 levels"),
        ("a: &a {<<: *a}", "limit of 32 levels"),
        ("[a, b]: 1", "line 1: a key should be a plain name"),
        (f"base: {'x' * 5000}", "Cannot open the recipe"),
        ('base: "a\\0b"', "Cannot open the recipe"),
    ],
    ids=range(7),
)
def test_recipes_that_stand_for_too_much(tmp_path, text, cause):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_config(str(tmp_path / "mine.yaml"))


def test_ordinary_aliases_and_chains_of_bases_are_read(tmp_path):
    (tmp_path / "1.yaml").write_text("base: tabletop\ntrain.tasks: &some [0, 2]\neval.tasks: *some")
    for number in range(2, limits.BASE_RECIPES + 3):
        (tmp_path / f"{number}.yaml").write_text(f"base: {number - 1}.yaml")
    assert load_config(str(tmp_path / "17.yaml")).eval.tasks == ["0", "2"]
    with pytest.raises(InputError, match=r"18\.yaml is past the limit of 16 files"):
        load_config(str(tmp_path / "18.yaml"))


@given(st.lists(st.sampled_from([*'[]{}:,-?\n "a1', ": ", "&a ", "*a", "<<: ", "!!int ", "!!timestamp ", "!!bool "])))
def test_any_text_is_read_or_refused_as_input(tmp_path_factory, parts):
    file = tmp_path_factory.getbasetemp() / "any text"
    file.write_text("k: " + "".join(parts))
    for read in (read_yaml, read_json, lambda file: read_keys(file, 1)):
        try:
            assert isinstance(read(file), dict)
        except InputError as error:
            assert file.name in str(error)


def test_long_numbers_and_long_seed_lists(tmp_path, monkeypatch):
    file = tmp_path / "seeds.json"
    file.write_text(f'{{"most": -{"9" * 100}}}')
    assert read_json(file) == {"most": 1 - 10**100}
    file.write_text(f'{{"seed": {"9" * 100_000}}}')
    with pytest.raises(InputError, match="limit of 100 digits"):
        read_json(file)
    monkeypatch.setattr(limits, "SEEDS", 3)
    file.write_text(json.dumps({task: {"success_seeds": list(range(len(task)))} for task in ("fit", "long")}))
    assert read_seeds(file, "fit").seeds == [0, 1, 2]
    with pytest.raises(InputError, match="limit of 3 seeds"):
        read_seeds(file, "long")


@pytest.mark.parametrize(
    "name", ["published_metadata/model.safetensors.index.json", "checkpoints/common/tokenizer.json"]
)
def test_a_7b_models_files_fit_ten_times_over(name):
    file = SHARED / "model" / name
    need(file.is_file(), "the reference data in ../shared is absent")
    assert read_json(file) == json.loads(file.read_bytes()) and 10 * file.stat().st_size < limits.JSON_BYTES


def test_a_write_is_on_the_disk_before_it_is_renamed_and_a_failed_one_leaves_nothing(tmp_path, monkeypatch):
    file = tmp_path / "results.json"
    write_whole(file, "old")

    def full_disk(descriptor):
        assert os.fstat(descriptor).st_size == len("newer") and file.read_text() == "old"
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_whole(file, "newer")
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "old"


def test_the_docs_state_every_limit():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    for name, most in vars(limits).items():
        if name.isupper() and isinstance(most, int) and name not in ("KIB", "MIB", "GIB"):
            spellings = (f"{most:,}", f"{most / limits.KIB:g} KiB", f"{most / limits.MIB:g} MiB")
            assert any(f"| {spelling} " in page for spelling in spellings), name
