"""Supervised steps on real ranks: the schedule, and a plugin's dropout and batch norm."""

import pytest
from ranks_worker import on_ranks


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = {
        "plain": {},
        "continued": {"earlier noise": 7},
        "later": {"step": 3},
        "reseeded": {"settings": {"seed": 1}},
        "cycled": {"settings": {"sft.cycle_beta1": True}},
        "lora": {"settings": {"model.lora_rank": 2}},
        "built in": {"built in": True},
    }
    two = {name: {"settings": {}} | case for name, case in cases.items()}
    one = {"plain": {"settings": {"train.micro_batch_chunks": 3}}}
    return on_ranks("imitation_worker.py", tmp_path_factory.mktemp("imitation") / "ranks", "cpu", two, one)


@pytest.fixture
def found(results):
    return results.two


def test_an_examples_generator_follows_from_the_seed_the_step_and_its_place_in_the_batch(results):
    def noise(result):
        return [number for of_rank in result["noise"] for number in of_rank]

    assert noise(results.one["plain"]) == noise(results.two["plain"]) == noise(results.two["continued"])
    assert len({number for name in ("plain", "later", "reseeded") for number in noise(results.two[name])}) == 3 * 8


def test_the_schedule_leaves_beta1_alone_unless_asked(found):
    assert found["plain"]["beta1"] == found["later"]["beta1"] == 0.9
    assert found["cycled"]["beta1"] == pytest.approx(0.85)


def test_a_plugin_learns_with_dropout_that_follows_from_the_step(found):
    assert found["plain"]["modes"] == [True, False, False]
    assert found["plain"]["held out"][0] == found["plain"]["held out"][1]
    assert found["plain"]["loss"] == found["continued"]["loss"]
    assert len({found[name]["loss"] for name in ("plain", "later", "reseeded")}) == 3


def test_batch_norm_learns_the_same_statistics_on_every_rank_and_none_under_lora(found):
    first, second = found["plain"]["means"]
    assert first == second and any(first) and not any(found["lora"]["means"][0])


def test_the_built_in_model_stays_in_the_mode_that_it_was_compiled_in(found):
    assert found["built in"]["modes"] == [False] * 3
