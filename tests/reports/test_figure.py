from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl.errors import InputError
from vla_rl.reports.methods.grouping import group_runs
from vla_rl.reports.plots import figure
from vla_rl.reports.plots.curves import Series, average, mean_curves


def rows(*rates, actions=100, seconds=1800, held_out=1):
    """Half of a step's time goes to its rollout. Validation takes an hour, which is no training."""
    return [
        {"step": step, "env_steps": actions * step, "eval/success_rate": rate, "eval/held_out": held_out}
        | {"time/eval": 3600}
        | ({"time/rollout": seconds / 2, "time/update": seconds / 2, "update/entropy": step} if step else {})
        for step, rate in enumerate(rates)
    ]


def curves(*runs, methods=None, **options):
    panels, notes = mean_curves(group_runs(runs, methods, by_algorithm=True), **options)
    return [curve for own in panels.values() for curve in own], " ".join(notes)


def texts(file):
    return [element.text for element in ElementTree.parse(file).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture
def seeds(make_run):
    return [
        make_run("a", "10", rows=rows(0.2, 0.4, 0.6)),
        make_run("b", "11", "seed=1", rows=rows(0.2, 0.6, 1.0, actions=200, seconds=900)),
    ]


@pytest.mark.parametrize(
    ("x", "positions", "mean"),
    [
        ("steps", [0, 1, 2], [0.2, 0.5, 0.8]),
        ("env_steps", [0, 100, 200], [0.2, 0.4, 0.6]),
        ("hours", [0, 0.25, 0.5], [0.2, 0.45, 0.7]),
    ],
)
def test_seeds_are_averaged_at_equal_positions(seeds, x, positions, mean):
    [curve], notes = curves(*seeds, x=x)
    assert (curve.method, curve.scenes, curve.x.tolist(), notes) == ("GRPO", "held-out scenes", positions, "")
    assert curve.mean == pytest.approx(mean)


@pytest.mark.parametrize(("spread", "margin"), [("std", 0.2 * 2**0.5), ("sem", 0.2), ("ci", 0.2 * 12.7062)])
def test_the_band_is_the_spread_over_seeds(seeds, spread, margin):
    [curve], _ = curves(*seeds, spread=spread)
    assert curve.margin == pytest.approx([0, margin / 2, margin], rel=1e-5)
    assert curves(seeds[0], spread=spread)[0][0].margin is None


@given(st.lists(st.sets(st.integers(0, 20), min_size=1), min_size=2, max_size=4))
def test_a_mean_is_always_over_all_seeds(positions):
    seeds = [Series(x := np.array(sorted(own), float), x + number) for number, own in enumerate(positions)]
    x, mean, margin = average(seeds, "std")
    assert x.tolist() == [p for p in sorted(set().union(*positions)) if all(min(o) <= p <= max(o) for o in positions)]
    assert mean == pytest.approx(x + (len(seeds) - 1) / 2) and margin == pytest.approx(
        np.std(range(len(seeds)), ddof=1)
    )


def test_a_run_that_is_behind_shortens_its_curve_and_is_named(make_run, seeds):
    behind = make_run("behind", "10", "seed=2", rows=rows(0.2, 0.2), finished=False)
    unscored = make_run("unscored", "", "seed=3", rows=rows(0.9, 0.9, 0.9))
    [curve], notes = curves(*seeds, behind, unscored, make_run("begun", "", "seed=4"))
    assert curve.mean == pytest.approx([0.2, 0.4]) and "ends with behind, at its step 1 of 2" in notes
    assert "unscored has no results yet" in notes and "begun has not logged eval/success_rate" in notes
    assert len(curves(*seeds, unscored, metric="update/entropy")[0][0].runs) == 3


def test_only_seeds_of_one_method_on_the_same_scenes_are_averaged(make_run, seeds):
    others = [
        make_run("faster", "10", "train.lr=1", rows=rows(0, 1, 1)),
        make_run("ends", "10", "seed=2", "eval.every=0", rows=rows(0, 1, 1, held_out=0)),
        make_run("fewer", "1", "seed=3", "eval.trials=1", rows=rows(0, 1, 1)),
        make_run("copy", "10", rows=rows(0.2, 0.4, 0.6), checkpoint={"sha256": f"{seeds[0]}/checkpoints/step_000002"}),
    ]
    found, notes = curves(*seeds, *others)
    assert [[run.name for run in curve.runs] for curve in found] == [["a", "b"], ["faster"], ["ends"], ["fewer"]]
    assert "Counted once: copy" in notes and "different scenes (held-out scenes, scored scenes)" in notes


def test_an_evaluation_is_not_averaged_into_its_methods_curve(make_run):
    trained = make_run("trained", "10", "eval.every=0", rows=rows(0.2, 0.6, held_out=0))
    scored = make_run("scored", "11", command="eval --val-only", start="other", rows=rows(1, held_out=0))
    grouping = group_runs([scored, trained], None)
    grouping.names.update(dict.fromkeys(grouping.names, "ours"))  # as for an evaluation of that run's checkpoint
    [found] = mean_curves(grouping).panels.values()
    assert {curve.method: list(curve.mean) for curve in found} == {"ours (evaluation)": [1], "ours": [0.2, 0.6]}


def test_hours_on_other_hardware_get_a_note(make_run, seeds):
    larger = make_run("larger", "10", "seed=2", "ranks=2", rows=rows(0, 1, 1))
    assert "hours are not alike" in curves(*seeds, larger, x="hours")[1] and not curves(*seeds, larger)[1]


def test_smoothing_looks_only_backwards(seeds):
    assert curves(seeds[0], smooth=2)[0][0].mean == pytest.approx([0.2, 0.3, 0.5])


def test_the_figure_draws_the_means_and_bands_and_says_what_they_are(make_run, seeds, command, monkeypatch):
    drawn, save = [], figure._save
    monkeypatch.setattr(figure, "_save", lambda *arguments: drawn.append(arguments[0]) or save(*arguments))
    ppo = make_run("ppo", "10", "algorithm.name=ppo", rows=rows(0.2, 0.3, 0.4))
    base = make_run("base", "10", command="eval", rows=rows(0.25, held_out=0))
    shown = command("plot", *seeds, ppo, "--method", "_$x$ <b>&", base, "--spread=sem", "--order", "PPO")
    assert "Wrote curves.pdf and curves.svg" in shown
    assert texts("curves.svg")[-4:] == [
        "Mean and standard error over n runs.",
        "PPO (n=1)",
        "GRPO (n=2)",
        "_$x$ <b>&, on scored scenes",
    ]
    [axes] = drawn[0].axes
    for line, values in zip(axes.lines, ([20, 30, 40], [20, 50, 80], [25, 25]), strict=True):
        assert list(line.get_ydata()) == pytest.approx(values)
    [band] = axes.collections
    assert {round(y) for x, y in band.get_paths()[0].vertices if x == 2} == {60, 100}
    pdf = Path("curves.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_a_figure_replaces_only_a_figure_and_is_reproducible(seeds, tmp_path):
    files = [tmp_path / "new" / f"figure.{suffix}" for suffix in ("pdf", "svg", "PNG")]
    contents = [(figure.write_figure(seeds, files), [file.read_bytes() for file in files]) for _ in range(2)]
    assert contents[0] == contents[1]
    assert {"tabletop", "Training steps", "GRPO (n=2)", "Success on held-out scenes (%)"} <= set(texts(files[1]))
    (paper := tmp_path / "paper.pdf").write_text("%PDF of a paper")
    with pytest.raises(InputError, match="did not write it"):
        figure.write_figure(seeds, paper)


def test_bad_input_is_refused(make_run, seeds, refusal):
    make_run("sft", "10", command="sft", rows=[{"step": 100, "eval/success_rate": 0.5}])
    assert "Did you mean 'eval/success_rate'" in refusal("plot", "a", "--metric=eval/success")
    assert "sft records no simulator steps" in refusal("plot", "sft", "--x=env_steps")
    assert "sft records no hours" in refusal("plot", "sft", "--x=hours")
    assert "has logged a step" in refusal("plot", make_run("begun", ""))
    assert "End its name in .pdf" in refusal("plot", "a", "-o", "good.svg", "-o", "figure.jpg")
    assert "Cannot write" in refusal("plot", "a", "-o", "a/run.json/figure.svg")
    assert "Did you mean 'GRPO'" in refusal("plot", "a", "--order", "GRP")
    assert "1 or more" in refusal("plot", "a", "--smooth=0") and "Name some run" in refusal("plot")
