"""Columns of dates, as seconds since 1970 on the clock that the cell shows. A time zone is passed over."""

import calendar
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
from numpy.typing import NDArray

from gpuyard_core.data.tables.cells import as_strings, is_missing
from gpuyard_core.errors import BadInputError

_MONTHS = [name.lower() for name in calendar.month_abbr[1:]]
_MONTH = rf"(?P<name>{'|'.join(_MONTHS)})[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_CLOCK = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?)? *(?P<half>[ap]m)?"
    r" *(?:[a-z]{1,4})? *(?:[+-]\d\d:?(?:\d\d)?)?)?"
)
# `first` and `middle` are a day and a month, in either order. With points between them, the day is always first.
_WRITTEN = [
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<first>\d\d?)[-/](?P<middle>\d\d?)[-/](?P<year>\d{4}|\d\d)",
    r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
    r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
    rf"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?{_MONTH}[-/, ]*(?P<year>\d{{4}}|\d\d)",
    rf"{_MONTH}[-/ ](?P<day>\d\d?)(?:st|nd|rd|th)?[-/, ]+(?P<year>\d{{4}}|\d\d)",
    rf"{_MONTH}[-/, ]+(?P<year>\d{{4}})",
    r"(?P<year>\d{4})[-/](?P<month>\d\d)",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)(?:\.0)?",
]
# Seconds since 1970, or thousandths, millionths or billionths of them, from 1998 to 2033.
_EPOCH = r"^(?P<seconds>9\d{8}|1\d{9})(?:\d{3}){0,3}(?:\.\d+)?$"
_NAME = re.compile(r"(?i:(^|[\s_.-])(date|datetime|timestamp|time|day|ts)$|^date|_(at|on)$)|[a-z](Date|Time)$")
# Databases write the year 1 or 9999 for "never".
_YEARS = range(1500, 2500)
_ROWS_AT_ONCE = 1 << 16


def read_dates(cells: Any, what: str, usual: bool | None) -> tuple[NDArray[np.float64], bool | None]:
    """The seconds of an Arrow column of any type, with NaN for a cell that is missing or that is no date.

    With them, whether the day comes first: as the cells show it, or else as is `usual`.
    """
    readings = _readings(cells)
    by_month, by_day = np.isfinite(readings).sum(axis=1).tolist()
    day_first = usual if by_month == by_day else by_day > by_month
    if day_first is None and not np.array_equal(readings[0], readings[1], equal_nan=True):
        reason = "could start with the day or with the month; set `day_first` (--day-first or --no-day-first)"
        raise BadInputError(f"{what}: its dates {reason}", "params.day_first")
    return readings[1 if day_first else 0], day_first


def are_dates(texts: Sequence[str]) -> bool:
    """Whether nine in ten of these different cells are."""
    filled = [text for text in texts if not is_missing(text)]
    readings = _readings(pa.array(filled, pa.string()))
    return bool(np.isfinite(readings).any(axis=0).sum() >= 0.9 * len(filled) > 0)


def are_milliseconds(cells: Collection[str]) -> bool:
    """Since 1970, as pandas writes dates in JSON: whole hours, or moments from 1998 to 2033 that are no round sums."""
    filled = [cell for cell in cells if cell]
    if len(filled) < 3 or not all(re.fullmatch(r"-?[0-9]{1,13}", cell) for cell in filled):
        return False
    numbers = np.array(filled, np.int64)
    are_hours = np.abs(numbers).max() > 1e10 and not (numbers % 3_600_000).any()
    return bool(are_hours or (numbers.min() > 9e11 and numbers.max() < 2e12 and (numbers % 1_000_000).any()))


def is_named_as_a_date(name: str) -> bool:
    """Nothing else tells 20240131 or 1706659200 from an amount."""
    return bool(_NAME.search(name))


def _readings(cells: Any) -> NDArray[np.float64]:
    """A line for each order of 01/02/2024: with the month first, and with the day first."""
    pieces = [_parsed(cells[at : at + _ROWS_AT_ONCE]) for at in range(0, max(1, len(cells)), _ROWS_AT_ONCE)]
    return np.concatenate(pieces, axis=1)


def _parsed(cells: Any) -> NDArray[np.float64]:
    if pa.types.is_timestamp(cells.type):
        cells = pyarrow.compute.local_timestamp(cells).cast(pa.timestamp("s"), safe=False)
    elif pa.types.is_floating(cells.type):
        cells = cells.cast(pa.int64(), safe=False)
    elif pa.types.is_nested(cells.type):
        cells = as_strings(cells)
    texts = pyarrow.compute.utf8_lower(pyarrow.compute.utf8_trim_whitespace(cells.cast(pa.string())))
    different = texts.unique()
    seconds = np.tile(_numbers(pyarrow.compute.extract_regex(different, _EPOCH), "seconds", np.nan), (2, 1))
    for pattern in _WRITTEN:
        left = np.flatnonzero(np.isnan(seconds).all(axis=0))
        parts = pyarrow.compute.extract_regex(different.take(left), f"^{_WEEKDAY}{pattern}{_CLOCK}$")
        seconds[:, left] = [_seconds(parts, *order) for order in (("middle", "first"), ("first", "middle"))]
    return seconds[:, np.asarray(pyarrow.compute.index_in(texts, different, skip_nulls=False))]


def _seconds(parts: Any, day_part: str, month_part: str) -> NDArray[np.float64]:
    names = parts.type.names
    day_part, month_part = (day_part, month_part) if day_part in names else ("day", "month")
    year, day = _numbers(parts, "year", 0), _numbers(parts, day_part, 1)
    is_short = np.asarray(pyarrow.compute.utf8_length(parts.field("year"))) == 2
    year += np.where(is_short, np.where(year < 69, 2000, 1900), 0)
    month = _numbers(parts, month_part, 0)
    if "name" in names:
        month = 1 + np.array(pyarrow.compute.index_in(parts.field("name"), pa.array(_MONTHS)).fill_null(-1), float)
    hour, minute, second = (_numbers(parts, name, 0) for name in ("hour", "minute", "second"))
    half = np.array(parts.field("half").to_numpy(zero_copy_only=False))
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "pm"))
    months = (12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    first, following = ((months + more).astype("datetime64[D]").astype(np.int64) for more in (0, 1))
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first) & (hour <= 24) & (minute < 60)
    exists &= (year >= _YEARS.start) & (year < _YEARS.stop)
    return np.where(exists, 86_400 * (first + day - 1) + 3600 * hour + 60 * minute + second, np.nan)


def _numbers(parts: Any, name: str, otherwise: float) -> NDArray[np.float64]:
    """Of one group of a pattern."""
    if name not in parts.type.names:
        return np.full(len(parts), otherwise, np.float64)
    digits = pyarrow.compute.struct_field(parts, name)
    digits = pyarrow.compute.if_else(pyarrow.compute.equal(digits, ""), None, digits)
    return np.array(digits.cast(pa.float64()).fill_null(otherwise))
