from datetime import UTC, datetime, timedelta

import pytest

from gpuyard.sdk.job_summary import elapsed
from gpuyard_api.dashboard import filters
from gpuyard_core.formatting import format_bytes, format_bytes_used
from gpuyard_core.units import GIB, KIB, MIB

START = datetime(2027, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1.5 * KIB, "1.5 KiB"),
        (MIB - 1, "1.0 MiB"),
        (2.5 * MIB, "2.5 MiB"),
        (10**9, "953.7 MiB"),
        (GIB - 1, "1.0 GiB"),
        (2048 * GIB, "2.0 TiB"),
    ],
)
def test_size_has_one_decimal_in_the_largest_unit_that_it_fills(size, text):
    assert format_bytes(size) == text


def test_memory_in_use_has_the_unit_of_the_whole():
    assert format_bytes_used(300 * MIB, 15 * GIB) == "0.3 of 15.0 GiB"
    assert format_bytes_used(11.2 * GIB, 11.2 * GIB) == "11.2 of 11.2 GiB"


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-3, "0 s"), (0.04, "0.04 s"), (1.5, "1.5 s"), (9.999, "10 s"), (12.6, "13 s"), (120, "2 min"), (7200, "2 h")],
)
def test_command_and_dashboard_give_a_duration_alike(seconds, text):
    end = START + timedelta(seconds=seconds)
    assert elapsed(START.isoformat(), end.isoformat()) == filters.ALL["span"](START, end) == text
