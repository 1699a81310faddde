"""A kind of model from outside the package: its own keys and files, and a start without a folder."""

import json
import shutil
import sys

import numpy as np
import pytest
import yaml

from helpers import PLUGINS, SHIPPED, call_main, in_process, python, read_results
from vla_rl import InputError, load_policy
from vla_rl.checkpoints import locating
from vla_rl.config import plugins, reference
from vla_rl.config.recipe import load_config
from vla_rl.reports.roles import schema_of
from vla_rl.storage import location

SMALL = f"{PLUGINS / 'small_kind.py'}:Small"
SFT = ["sft", "tabletop", f"model.kind={SMALL}", "model.width=5", "sft.episodes=4", "sft.steps=2", "eval.trials=1"]
SFT += ["train.tasks=[0]", "eval.tasks=[0]", "rollout.envs_per_rank=2"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    in_process(*SFT, f"output_dir={folder}")
    return folder


@pytest.fixture
def step(trained, tmp_path):
    """A copy of its checkpoint, without the hashes, so that it can be edited."""
    without = shutil.ignore_patterns("resume", "vla_rl.sha256")
    return shutil.copytree(trained / "checkpoints" / "step_000002", tmp_path / "step", ignore=without)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (metadata := tmp_path / "site" / "small-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: small\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[vla_rl.policies]\nsmall = small_kind:Small\n")
    shutil.copy(PLUGINS / "small_kind.py", metadata.parent)
    monkeypatch.syspath_prepend(metadata.parent)
    yield
    plugins.load.cache_clear()
    sys.modules.pop("small_kind", None)


def test_it_starts_without_a_folder_and_saves_its_keys_and_the_experts_statistics(trained, step):
    policy = load_policy(trained, kind=SMALL)
    assert policy.checkpoint.settings.width == 5 and policy.checkpoint.settings.use_proprio
    assert policy.predict(np.zeros((32, 32, 3), np.uint8), "pick", np.zeros(4)).shape == (4, 4)
    assert policy.checkpoint.statistics["tabletop"]["num_transitions"] > 4
    record, results = json.loads((step / "vla_rl.json").read_text()), read_results(trained)
    assert record["width"] == results["protocol"]["model.width"] == 5 and not {"verbose", "attention"} & set(record)
    assert results["trained_from"]["path"] is None
    assert load_config(str(trained / "config.yaml")).model.width == 5
    with pytest.raises(InputError, match="do not fit the model"):
        load_policy(trained, kind=SMALL, width=6)


def test_resuming_and_tables_go_by_the_roles_of_its_keys(trained, installed):
    again = [*SFT, f"output_dir={trained}"]
    assert "model.width was 5, and is now 6" in in_process(*again, "model.width=6", code=2).stderr
    in_process(*again, "model.verbose=true")
    method = schema_of("tabletop").method_of("eval", {"model.kind": "small", "model.verbose": True})
    assert method["model.width"] == 8 and not {"model.verbose", "model.head"} & set(method)


def test_only_sft_starts_without_weights_and_a_recipes_checkpoint_does_not_get_in_its_way(refusal):
    assert "needs trained weights" in refusal("train", "tabletop", f"model.kind={SMALL}")
    printed = yaml.safe_load(call_main("sft", "--dry-run", "tabletop_stack", f"model.kind={SMALL}").stdout)
    assert printed["model"]["path"] is None and printed["sft"]["from_scratch"]
    assert load_config("libero_10", [f"model.kind={SMALL}"]).model.path is None
    assert load_config("libero_10", ["model.kind=openvla_oft"]).model.path


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.atention=causal"], "Did you mean 'model.attention'"),
        (["attention=causal"], "Did you mean 'model.attention'"),
        (["model.widht=3"], "Did you mean 'model.width'"),
        (["model.width=wide"], "model.width='wide': Input should be a valid integer"),
        (["model.width=3"], "model.width is for models of kind small, and not openvla_oft"),
        (
            ["model.kind=small", "model.head=l1"],
            "model.head is for models of kind openvla or openvla_oft, and not small",
        ),
    ],
)
def test_a_wrong_key_is_named(installed, refusal, words, cause):
    assert cause in refusal("eval", "tabletop", *words)


def test_the_key_table_lists_an_installed_kinds_keys(installed):
    assert ("model.width", "8", "Size of the hidden layer.") in reference.rows()


def test_a_kind_recognises_its_folder_and_only_then_are_its_files_fetched(installed, step, monkeypatch):
    (step / "vla_rl.json").unlink()
    (step / "config.json").write_text('{"model_type": "other"}')
    with pytest.raises(InputError, match=r"No installed kind of model \(.*small\) recognises.*'other'"):
        load_policy(step)
    (step / "small.json").write_text("{}")
    with pytest.raises(InputError, match=r"does not record its settings.*: width=8$"):
        load_policy(step)
    asked = []
    for module in (locating, location):
        monkeypatch.setattr(module, "snapshot", lambda _, patterns, **__: asked.append(set(patterns)) or step)
    assert load_policy("lab/small", width=5).checkpoint.settings.kind == "small"
    common = {"*.json", "platform.yaml", "vla_rl.sha256"}
    assert asked == [common, common | {"*.small"}, {"model.safetensors"}]


def test_a_recorded_key_that_the_kind_no_longer_has_is_reported(step, capsys):
    load_policy(step, kind=SMALL)
    assert "ignored" not in capsys.readouterr().err
    record = json.loads((step / "vla_rl.json").read_text())
    (step / "vla_rl.json").write_text(json.dumps(record | {"activation": "tanh"}))
    load_policy(step, kind=SMALL)
    assert "was trained with ['activation']" in capsys.readouterr().err


def test_a_kinds_own_preset_key_is_recorded(step, tmp_path):
    code = (PLUGINS / "small_kind.py").read_text().replace("    width: int", '    preset: str = "a"\n    width: int')
    (file := tmp_path / "with_preset.py").write_text(code)
    load_policy(step, kind=f"{file}:Small", preset="b").checkpoint.write_record(step)
    assert load_policy(step, kind=f"{file}:Small").checkpoint.settings.preset == "b"


def test_a_record_can_name_no_code_and_no_path(tmp_path):
    folder, ran = shutil.copytree(SHIPPED, tmp_path / "copy"), tmp_path / "ran"
    (code := tmp_path / "code.py").write_text(f"open({str(ran)!r}, 'w')")
    record = json.loads((folder / "vla_rl.json").read_text())
    (folder / "vla_rl.json").write_text(json.dumps(record | {"platform": f"{code}:ARM", "fallback_path": "/x"}))
    assert load_policy(folder).checkpoint.settings.fallback_path is None
    (folder / "vla_rl.json").write_text(json.dumps(record | {"kind": f"{code}:Kind"}))
    with pytest.raises(InputError, match="If you trust it"):
        load_policy(folder)
    assert schema_of(None).method_of("eval", {"model.kind": f"{code}:Kind", "model.width": 3})["model.width"] == 3
    assert not ran.exists()


def test_rebuilding_a_config_imports_no_kind():
    values = {"env.suite": "tabletop", "model.kind": SMALL, "model.width": 5}
    python(
        "import sys; from vla_rl.config.recipe import config_from, dotted\n"
        f"assert dotted(config_from({values!r}))['model.width'] == 5 and 'torch' not in sys.modules"
    )


def test_the_token_head_refuses_unbounded_normalisation(tmp_path):
    (tmp_path / "arm.yaml").write_text("base: tabletop\nbounds: mean_std\naction_low: -1,-1,-1,0\naction_high: 1,1,1,1")
    adapted = {"platform": tmp_path / "arm.yaml", "adapt": True, "use_proprio": False}
    with pytest.raises(InputError, match="cover only -1 to 1"):
        load_policy(SHIPPED, **adapted)
    assert not load_policy(SHIPPED, head="l1", **adapted).checkpoint.action_normalizer.is_range
