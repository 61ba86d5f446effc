import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gpuyard_core.data.tables.dates import are_dates, read_dates
from gpuyard_core.errors import BadInputError
from gpuyard_kernels.nets.date_features import cycles_in

DAYS = pd.date_range("1999-12-25", periods=800)
MOMENTS = DAYS + pd.to_timedelta(np.arange(800) * 6007 % 86_400, unit="s")


def read(cells, usual=None):
    return read_dates(pa.chunked_array([cells]), "it", usual)[0].tolist()


def seconds_of(moments):
    return (moments - pd.Timestamp(0)).total_seconds().tolist()


@pytest.mark.parametrize(
    "day",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%-m/%-d/%y",
        "%d.%m.%Y",
        "%d-%b-%y",
        "%d%b%Y",
        "%-d %B %Y",
        "%A, %B %-d, %Y",
        "%Y%m%d",
    ],
)
def test_dates_are_read_however_they_are_written(day):
    assert read(list(DAYS.strftime(day))) == seconds_of(DAYS)
    for clock in (" %H:%M:%S", "T%H:%M:%S.123Z", " %-I:%M:%S %p", " %H:%M:%S+02:00", " %H:%M:%S UTC"):
        assert read(list(MOMENTS.strftime(day + clock))) == seconds_of(MOMENTS), clock


@pytest.mark.parametrize(
    "cells",
    [
        pa.array(MOMENTS.as_unit("ns")),
        pa.array(MOMENTS.tz_localize("Asia/Tokyo")),
        np.array(seconds_of(MOMENTS)),
        np.array(seconds_of(MOMENTS), np.int64)[20:] * 1000,
    ],
)
def test_typed_dates_and_unix_times_keep_their_clock(cells):
    assert read(cells) == seconds_of(MOMENTS)[-len(cells) :]


def test_dates_that_could_be_read_both_ways_are_refused_unless_the_order_is_known():
    cells = ["01/02/2024", "01/03/2024"]
    with pytest.raises(BadInputError, match="set `day_first`"):
        read(cells)
    assert np.diff(read(cells, usual=True)) == 29 * 86_400
    assert np.diff(read(cells, usual=False)) == 86_400
    assert np.diff(read([*cells, "13/03/2024"], usual=False))[0] == 29 * 86_400


def test_what_is_no_day_of_the_calendar_is_missing():
    assert np.isnan(read(["2023-02-29", "0000-00-00", "9999-12-31", "", None, "soon", "2024-01-01 25:00"])).all()
    assert np.isnan(read([datetime.date.max, None])).all()


@pytest.mark.parametrize(
    "texts", [[f"20{year:02}-{year + 1:02}" for year in range(5, 16)], ["1.2.3", "1.10.2"], ["May", "June"], [""]]
)
def test_seasons_versions_and_months_are_no_dates(texts):
    assert not are_dates(texts)


@pytest.mark.parametrize(
    ("every", "count", "cycles"),
    [("D", 800, "year week"), ("h", 60, "day"), ("W", 200, "year"), ("MS", 60, "year"), ("YS", 30, "")],
)
def test_dates_have_only_the_cycles_that_they_show(every, count, cycles):
    assert cycles_in(np.array(seconds_of(pd.date_range("2001", periods=count, freq=every)))) == cycles.split()
