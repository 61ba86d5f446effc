import numpy as np
import pytest
from sklearn import metrics

from gpuyard_kinds.shared.networks import scores


def test_figures_are_those_of_scikit_learn():
    random = np.random.default_rng(0)
    truth, made, noise = random.integers(0, 4, 500), random.integers(0, 3, 500), random.normal(size=500)
    assert list(scores.of_classes(truth, made, 4, None).values()) == pytest.approx(
        [
            metrics.accuracy_score(truth, made),
            metrics.balanced_accuracy_score(truth, made),
            metrics.f1_score(truth, made, average="macro"),
        ]
    )
    assert scores.of_classes(truth % 2, made % 2, 2, 1)["f1"] == pytest.approx(metrics.f1_score(truth % 2, made % 2))
    wanted = (metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score)
    assert list(scores.of_amounts(truth, truth + noise).values()) == pytest.approx(
        [f(truth, truth + noise) for f in wanted]
    )

    chances = (noise + (truth == 0)).round(1)
    assert scores.auc(truth == 0, np.column_stack([-chances, chances]), 1) == pytest.approx(
        metrics.roc_auc_score(truth == 0, chances)
    )
    each = random.dirichlet([1] * 4, 500)
    assert scores.auc(truth, each, None) == pytest.approx(metrics.roc_auc_score(truth, each, multi_class="ovr"))


def test_threshold_from_probabilities_alone_is_as_good_as_one_chosen_by_the_truth():
    random = np.random.default_rng(0)
    chances = random.beta(0.3, 6, 50_000)
    truth = random.random(len(chances)) < chances
    best = max(metrics.f1_score(truth, chances >= least) for least in np.arange(0.05, 0.5, 0.02))
    assert metrics.f1_score(truth, chances >= scores.best_threshold(chances)) > 0.99 * best
