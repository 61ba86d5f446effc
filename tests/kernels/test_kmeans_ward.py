from itertools import combinations

import numpy as np
import pytest

from gpuyard_kernels.kmeans.cpu import ward
from gpuyard_kernels.kmeans.cpu.ward import join_cheapest


@pytest.mark.parametrize("seed", range(5))
def test_joins_the_same_pairs_as_trying_them_all(seed):
    rng = np.random.default_rng(seed)
    means, masses = rng.standard_normal((40, 3)), rng.uniform(0.1, 10, 40)
    groups = list(zip(means.copy(), masses.copy(), strict=True))

    def cost(pair):
        (a, mass_a), (b, mass_b) = (groups[index] for index in pair)
        return np.square(a - b).sum() / (1 / mass_a + 1 / mass_b)

    for _ in range(25):
        first, second = min(combinations(range(len(groups)), 2), key=cost)
        (a, mass_a), (b, mass_b) = groups[first], groups.pop(second)
        groups[first] = (mass_a * a + mass_b * b) / (mass_a + mass_b), mass_a + mass_b

    np.testing.assert_allclose(join_cheapest(means, masses, 15), [mean for mean, _ in groups])


def test_too_many_to_try_all_pairs_still_joins_twins(monkeypatch):
    monkeypatch.setattr(ward, "_JOINING_WORK", 1)
    rng = np.random.default_rng(0)
    grid = np.indices((40, 40)).reshape(2, -1).T.astype(float)
    means = rng.permutation(np.vstack([grid, grid[::3] + 1e-3]))
    left = join_cheapest(means, np.ones(len(means)), len(grid))
    assert len(np.unique(left.round(), axis=0)) >= 0.995 * len(grid) == 0.995 * len(left)
