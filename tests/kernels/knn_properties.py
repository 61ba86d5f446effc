"""The comparison with a brute force over drawn shapes, for the CPU and the emulated card."""

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.kernels.knn_cases import split
from tests.kernels.knn_reference import assert_search


def check_drawn_searches(device, examples):
    slow = [HealthCheck.too_slow]

    @settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=slow)
    @given(
        spare_rows=st.integers(0, 900),
        queries=st.integers(1, 70),
        columns=st.integers(1, 70),
        neighbors=st.integers(1, 70),
        offset=st.sampled_from([0, 1e5]),
        decimals=st.sampled_from([0, 9]),
        dtype=st.sampled_from([np.float32, np.float64]),
        metric=st.sampled_from(["l2", "cosine"]),
    )
    def check(spare_rows, queries, columns, neighbors, offset, decimals, dtype, metric):
        drawn = split(neighbors + spare_rows, queries, columns, seed=spare_rows)
        points, queries = (rows.astype(dtype).round(decimals) + dtype(offset + 0.5) for rows in drawn)
        assert_search(points, neighbors, queries, metric, device=device)

    check()
