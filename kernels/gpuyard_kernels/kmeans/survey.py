"""A first look at the data: find bad values, and choose the frame in which distances are measured."""

import math

import numpy as np

from gpuyard_kernels.arrays import Doubles, Flags, Longs
from gpuyard_kernels.checks import MAX_MAGNITUDE
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.kmeans.device import HAS_INFINITY, HAS_NAN, Frame, Moments, Table
from gpuyard_kernels.kmeans.rounding import TOP_EXPONENT

_ORIGIN_ROWS = 255


def survey(table: Table, clusters: int, start: Doubles | None, missing: str, standardize: bool) -> Frame:
    origin = _typical_row(table)
    unit = np.ones(table.columns)
    moments = table.moments(origin, unit, None)
    skipped = _find_skipped(table, moments, missing)
    usable_rows = table.rows if skipped is None else table.rows - int(np.count_nonzero(skipped))
    if clusters > usable_rows:
        raise BadInputError(
            f"{clusters:,} clusters is more than the {usable_rows:,} rows that have no missing value "
            f"({table.rows - usable_rows:,} were skipped)"
        )
    if skipped is not None:
        moments = table.moments(origin, unit, skipped)

    magnitude = np.maximum(-moments.low, moments.high)
    if magnitude.max() > MAX_MAGNITUDE:
        problem = f"has a value of size {magnitude.max():.3g}, and distances overflow beyond {MAX_MAGNITUDE:g}"
        raise BadInputError(problem, column=int(magnitude.argmax()))
    # Sums of squares cancel about an origin outside the data, and underflow for a tiny column.
    inside = np.clip(origin, moments.low, moments.high)
    tiny = (magnitude > 0) & (magnitude < 1 / MAX_MAGNITUDE)
    if tiny.any() or (inside != origin).any():
        origin, unit = inside, np.where(tiny, 2.0**600, 1.0)
        moments = table.moments(origin, unit, skipped)

    mean = moments.total / moments.present
    # A filled value sits at the mean: it counts as a row and adds no spread.
    deviation = np.sqrt(np.maximum(moments.squares - moments.total * mean, 0) / usable_rows) / unit
    scale = np.where(deviation > 1e-290, deviation, 1.0) if standardize else np.ones(table.columns)
    reach = np.maximum(moments.high - origin, origin - moments.low)
    if start is not None:
        reach = np.maximum(reach, np.abs(start - origin).max(axis=0))
        if (reach / (4 * MAX_MAGNITUDE) > scale).any():
            raise BadInputError(f"a starting centroid is over {MAX_MAGNITUDE:g} standard deviations from the data")
    zoom = math.ldexp(1.0, min(TOP_EXPONENT - math.frexp((reach / scale).max())[1], 1000))
    gain = zoom / scale
    variance = float(np.square(deviation * gain).mean())
    return Frame(origin, gain, zoom, origin + mean / unit, scale, magnitude, variance, skipped, usable_rows)


def take_filled(table: Table, frame: Frame, rows: Longs) -> Doubles:
    values = table.take(rows)
    np.copyto(values, frame.center, where=np.isnan(values))
    return values


def _typical_row(table: Table) -> Doubles:
    """Column medians of evenly spaced rows. Unlike the mean, a sentinel value cannot drag them off the data."""
    count = min(table.rows, _ORIGIN_ROWS)
    values = table.take(np.arange(count) * table.rows // count)
    usable = np.abs(values) <= MAX_MAGNITUDE
    ordered = np.sort(np.where(usable, values, np.inf), axis=0)
    medians = ordered[usable.sum(axis=0) // 2, np.arange(table.columns)]
    return np.where(np.isfinite(medians), medians, 0.0)


def _find_skipped(table: Table, moments: Moments, missing: str) -> Flags | None:
    """Refuse what cannot be clustered, and mark the rows to leave out, if there are any."""
    if (moments.high == np.inf).any() or (moments.low == -np.inf).any():
        row = int((table.flags() & HAS_INFINITY).argmax())
        raise BadInputError("is infinite", row, int(np.isinf(table.take(np.array([row]))).argmax()))
    if (moments.present == table.rows).all():
        return None
    if missing == "fail":
        row = int((table.flags() & HAS_NAN).argmax())
        raise BadInputError("is missing", row, int(np.isnan(table.take(np.array([row]))).argmax()))
    if not moments.present.all():
        raise BadInputError(f"has no value in any of its {table.rows:,} rows", column=int(moments.present.argmin()))
    return table.flags() if missing == "skip" else None
