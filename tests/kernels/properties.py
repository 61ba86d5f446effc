"""The comparison with float64 over drawn shapes, for the CPU and the emulated card."""

import numpy as np
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from tests.kernels.reference import EmptyClusterError, assert_matches_lloyd, blobs


def check_drawn_shapes(device, examples):
    slow = [HealthCheck.too_slow]

    @settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=slow)
    @given(
        spare_rows=st.integers(1, 1200),
        columns=st.integers(1, 70),
        clusters=st.integers(1, 140),
        offset=st.sampled_from([0, 1e5]),
        dtype=st.sampled_from([np.float32, np.float64]),
    )
    def check(spare_rows, columns, clusters, offset, dtype):
        points = (10 * blobs(clusters + spare_rows, columns, seed=spare_rows) + dtype(offset)).astype(dtype)
        try:
            assert_matches_lloyd(points, points[:clusters], device)
        except EmptyClusterError:
            reject()

    check()
