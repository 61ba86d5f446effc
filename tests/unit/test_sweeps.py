import pytest

from gpuyard_api.services.sweep_ranking import rank
from gpuyard_core.errors import InvalidError
from gpuyard_core.job import Job, SweepPoint
from gpuyard_core.kinds import KINDS
from gpuyard_core.needs import Needs
from gpuyard_core.spec import Spec
from gpuyard_core.sweeps import SweepSpec
from gpuyard_core.validation import validate


def grid(**sweep):
    return validate(SweepSpec, {"kind": "kmeans", "sweep": sweep})


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("2..5", [2, 3, 4, 5]),
        (" 2 .. 9 : 3 ", [2, 5, 8]),
        ("0.1..0.3:0.1", [0.1, 0.2, 0.3]),
        ("-1..1,10", [-1, 0, 1, "10"]),
        ("l2, cosine,", ["l2", "cosine"]),
        ("1e-4,0.10,../data", ["1e-4", "0.10", "../data"]),
        ("[64],[64, 64]", [[64], [64, 64]]),
        ([1, "a"], [1, "a"]),
    ],
)
def test_values_are_read_as_they_are_typed(typed, values):
    assert grid(x=typed).sweep == {"x": values}


@pytest.mark.parametrize(
    ("sweep", "reason"),
    [
        ({"x": "5..2"}, "upwards"),
        ({"x": "1..5:0"}, "upwards"),
        ({"x": "0.1..0.5"}, "needs a step, as in 0.1..0.5:0.1"),
        ({"x": "2...5"}, "needs a step|upwards"),
        ({"x": "2.."}, "a range such as"),
        ({"x": "1..1e99"}, "at most 256"),
        ({"x": "1..20", "y": "1..20"}, "makes 400 jobs"),
        ({"x": ""}, "at least 1"),
        ({"x": "[1],["}, "lists with commas"),
        ({"a-b": "1", "a_b": "2"}, "twice"),
        ({}, "at least 1"),
    ],
)
def test_bad_sweep_is_refused_with_its_reason(sweep, reason):
    with pytest.raises(InvalidError, match=reason):
        grid(**sweep)


def test_every_combination_is_a_point():
    assert [list(point.values()) for point in grid(a="1..2", b="x,y").points()] == [
        [1, "x"],
        [1, "y"],
        [2, "x"],
        [2, "y"],
    ]


def test_scripts_values_take_the_place_of_their_names_once():
    given = {"command": ["sh", "-c", "echo {a} ${a} {b} {c}"], "env": {"B": "{b}"}}
    varied = KINDS["script"].vary(given, {"a": "{b}", "b": 2})
    assert varied == {"command": ["sh", "-c", "echo {b} ${a} 2 {c}"], "env": {"B": "2"}}
    with pytest.raises(InvalidError, match=r"sweep.d: write \{d\} in the command"):
        KINDS["script"].vary(given, {"d": 1})


def ranked(kind, trials, by=None):
    """Each trial is its values and its result, which is None for one that has failed."""
    jobs = [
        Job.model_construct(
            id=str(number),
            kind=kind,
            title="t",
            owner="a",
            state="failed" if result is None else "succeeded",
            spec=Spec(kind=kind),
            needs=Needs(kind=kind),
            sweep=SweepPoint(id="sweep-1", values=values),
            result=result,
        )
        for number, (values, result) in enumerate(trials)
    ]
    return rank(reversed(jobs), by)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["rows", "accuracy", "test_accuracy", "loss"], "max:accuracy"),
        (["test_rmse", "rmse"], "min:rmse"),
        (["train_loss", "accuracy", "val_loss"], "min:val_loss"),
        (["epochs", "macro_f1"], "max:macro_f1"),
        (["best_train_loss", "bestValLoss"], "min:bestValLoss"),
        (["samples_per_second", "loss"], "min:loss"),
        (["accumulated", "mapped"], None),
    ],
)
def test_default_ranking_goes_by_the_names_of_the_figures(names, chosen):
    assert ranked("script", [({"x": 1}, dict.fromkeys(names, 1.0))]).ranked_by == chosen


def test_best_comes_first_and_jobs_without_the_figure_last():
    trials = [({"x": 1}, None), ({"x": 2}, {"loss": 0.5}), ({"x": 3}, {"loss": "n/a"}), ({"x": 4}, {"loss": 0.2})]
    assert [(t.values["x"], t.rank) for t in ranked("script", trials).items] == [(4, 1), (2, 2), (1, None), (3, None)]
    assert ranked("script", trials, "max:loss").summary == "The highest loss is at x=2."
    assert ranked("script", trials, "max:los").summary.endswith("did you mean 'loss'? The lowest loss is at x=4.")
    with pytest.raises(InvalidError, match="min:silhouette or max:silhouette"):
        validate(SweepSpec, {"kind": "script", "sweep": {"x": "1"}, "rank_by": "silhouette"})


def test_figure_that_is_the_same_in_all_jobs_does_not_rank_them():
    trials = [({"x": x}, {"mixed_precision": 16, "loss": 1 / x}) for x in (1, 2)]
    assert ranked("script", trials).summary == "The lowest loss is at x=2."


@pytest.mark.parametrize("unit", [1e-9, 1, 1e12])
def test_elbow_is_where_the_curve_bends_in_any_unit(unit):
    trials = [({"clusters": k}, {"inertia": unit * (100 * max(0, 7 - k) + 70 / k)}) for k in range(2, 21)]
    sweep = ranked("kmeans", trials)
    assert (sweep.ranked_by, sweep.elbow.at, sweep.items[0].values) == ("elbow", 7, {"clusters": 7})


def test_data_without_clusters_has_no_elbow():
    sweep = ranked("kmeans", [({"clusters": k}, {"inertia": 1000 / k}) for k in range(2, 21)])
    assert (sweep.elbow.at, {trial.rank for trial in sweep.items}) == (None, {None})
    assert sweep.summary.startswith("There is no elbow, so no job is the best. Sweep further")
    assert sweep.summary.endswith(" One at 2 would show only in a sweep from 1.")
    kinked = ranked("kmeans", [({"clusters": k}, {"inertia": (850 if k == 4 else 1000) / k}) for k in range(2, 21)])
    assert kinked.summary.startswith("There is only a faint elbow, at clusters=4.")


def test_inertia_of_zero_is_an_elbow():
    assert ranked("kmeans", [({"clusters": k}, {"inertia": max(0.0, 3.0 - k)}) for k in range(1, 6)]).elbow.at == 3
