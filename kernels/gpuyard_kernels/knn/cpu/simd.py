"""The vector micro-kernels: true distances in float64, and scores on lines.

Workspace rows are padded with zeros to whole vectors; the input's rows are not. A line is a row of the fast space,
rounded to 16-bit integers, times a scale of its own. Products of such integers sum with no error, and x86-64 takes
twice as many of them at once as of float32.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from gpuyard_kernels.cpu.simd import F32, F64, I32, I64, LANES, Double, Emitter, Int, Value, intrinsic, types

SUMS = 8  # partial sums of a true distance
_DOUBLES = ir.VectorType(F64, SUMS)
STRIP = 12  # rows of a tile
PANEL = 2 * LANES  # its queries, stored two columns at a time
# A line has this length, so that no value leaves 16 bits and no product of lines leaves 32.
_LENGTH = 32_000
_LIMIT = 2.0**48
# A row that is shorter than this in the fast space is scaled as if it had this length.
SHORTEST = 2.0**-48
_FLOATS, _SUMS, _SHORTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES), ir.IntType(16)


def clamped(e: Emitter, value: Value, low: Value, high: Value) -> Value:
    value = e.b.select(e.b.fcmp_ordered("<", value, high), value, high)
    return e.b.select(e.b.fcmp_ordered(">", value, low), value, low)


def _doubles(e: Emitter, row: Value, start: Value, mask: Value) -> Value:
    raw = e.load(row, start, SUMS, mask)
    return raw if raw.type.element == F64 else e.b.fpext(raw, _DOUBLES)


def _ordered_total(e: Emitter, sums: Value) -> Value:
    """In the order of the card's shuffles, so that both devices give the same bits."""
    for half in (4, 2, 1):
        sums = e.b.fadd(e.shuffle(sums, sums, range(half)), e.shuffle(sums, sums, range(half, 2 * half)))
    return e.b.extract_element(sums, I32(0))


def _summing(term: Callable[[Emitter, Value, Value, Value], Value]) -> Callable[..., Any]:
    @intrinsic(types.float64)
    def total(e: Emitter, left: Value, right: Value, columns: Int, scale: Double) -> Value:
        sums = e.variable(ir.Constant(_DOUBLES, None))

        def add(start: Value, mask: Value) -> None:
            value = term(e, _doubles(e, left, start, mask), _doubles(e, right, start, mask), e.splat(scale, SUMS))
            e.b.store(e.b.fadd(e.b.load(sums), value), sums)

        e.each_vector(columns, SUMS, add)
        return _ordered_total(e, e.b.load(sums))

    return total


def _squared_gap(e: Emitter, left: Value, right: Value, scale: Value) -> Value:
    gap = e.b.fmul(e.b.fsub(left, right), scale)
    return e.b.fmul(gap, gap)


# Each takes (left, right, columns, scale). Nothing is fused, for a fused sum would tell (a, b) from (b, a).
sum_of_squared_gaps = _summing(_squared_gap)
sum_of_products = _summing(lambda e, left, right, scale: e.b.fmul(e.b.fmul(left, right), scale))


@intrinsic(types.Tuple((types.float64, types.boolean)))
def widen(e: Emitter, row: Value, ahead: Value, columns: Int, out: Value) -> list[Value]:
    """Write a float32 or float64 row to `out` in float64, and prefetch the row `ahead`.

    Returns the largest size of a value that is not NaN, and whether one is NaN.
    """
    b = e.b
    peak, total = (e.variable(ir.Constant(_DOUBLES, None)) for _ in range(2))

    def copy(start: Value, mask: Value) -> None:
        e.prefetch(e.at(ahead, start))
        values = _doubles(e, row, start, mask)
        e.store(values, out, start)
        sizes = e.lanewise("fabs", values)
        b.store(b.select(b.fcmp_ordered(">", sizes, b.load(peak)), sizes, b.load(peak)), peak)
        b.store(b.fadd(b.load(total), sizes), total)

    e.each_vector(columns, SUMS, copy)
    largest = e.call(f"llvm.vector.reduce.fmax.v{SUMS}f64", F64, b.load(peak), fastmath=("nnan",))
    unordered = b.bitcast(b.fcmp_unordered("uno", b.load(total), b.load(total)), ir.IntType(SUMS))
    missing = b.icmp_unsigned("!=", unordered, unordered.type(0))
    return [largest, missing]


@intrinsic(types.void)
def clamp_to_box(e: Emitter, row: Value, low: Value, high: Value, columns: Int, out: Value) -> None:
    """Write to `out` the point of a box that is nearest to a widened row."""

    def clamp(start: Value, mask: Value) -> None:
        ends = (_doubles(e, end, start, mask) for end in (low, high))
        e.store(clamped(e, e.load(row, start, SUMS), *ends), out, start)

    e.each_vector(columns, SUMS, clamp)


@intrinsic(types.int64)
def lowest_bit(e: Emitter, bits: Int) -> Value:
    return e.b.cttz(bits, ir.IntType(1)(1))


def rounding(columns: int) -> float:
    """How far a line can be from its row, as a share of its length: half a step in each column, and float32's part."""
    return 1.1 * (math.sqrt(columns) / 2 / _LENGTH + 2.0**-21)


@intrinsic(types.UniTuple(types.float32, 2))
def to_line(e: Emitter, row: Value, origin: Value, width: Int, gain: Double, spare: Value, line: Value) -> list[Value]:
    """Write the line of a widened row. Returns its scale, and its squared length in the fast space."""
    b = e.b
    rough, exact = e.variable(ir.Constant(_FLOATS, None)), e.variable(ir.Constant(_SUMS, None))
    with e.vectors(width) as start:
        value = b.fptrunc(b.fmul(b.fsub(e.load(row, start), e.load(origin, start)), e.splat(gain)), _FLOATS)
        value = clamped(e, value, e.splat(F32(-_LIMIT)), e.splat(F32(_LIMIT)))
        e.store(value, spare, start)
        e.add_product(rough, value, value)
    length = e.lanewise("sqrt", b.fadd(e.total(b.load(rough)), F32(SHORTEST**2)))
    scale, inverse = b.fmul(length, F32(1 / _LENGTH)), e.splat(b.fdiv(F32(_LENGTH), length))
    with e.vectors(width) as start:
        whole = b.fptosi(e.lanewise("rint", b.fmul(e.load(spare, start), inverse)), _SUMS)
        e.store(b.trunc(whole, ir.VectorType(_SHORTS, LANES)), line, b.udiv(start, I64(2)))
        b.store(b.add(b.load(exact), b.mul(whole, whole)), exact)
    square = b.sitofp(e.call(f"llvm.vector.reduce.add.v{LANES}i32", I32, b.load(exact)), F32)
    return [scale, b.fmul(b.fmul(square, scale), scale)]


def _pair_products(e: Emitter, left: Value, right: Value) -> Value:
    """In each lane, the sum of the products of its two 16-bit halves. LLVM knows this pattern as one instruction."""
    wide = [
        e.b.sext(e.b.bitcast(side, ir.VectorType(_SHORTS, PANEL)), ir.VectorType(I32, PANEL)) for side in (left, right)
    ]
    products = e.b.mul(*wide)
    return e.b.add(*(e.shuffle(products, products, range(half, PANEL, 2)) for half in (0, 1)))


@intrinsic(types.int64)
def score_tile(
    e: Emitter, strip: Value, pitch: Int, terms: Value, panel: Value, pairs: Int, scales: Value, cutoffs: Value,
    scores: Value,
) -> Value:  # fmt: skip
    """Fill `scores`, STRIP x PANEL, with each row's bias plus its product with each query, times both their scales.

    `terms` has a scale and a bias for each row. Returns a bit for each query that has a score at or under its cutoff.
    The 24 accumulators fill AVX-512's registers; with fewer or narrower ones the tile runs in six parts.
    """
    b = e.b
    halves = (0, LANES)
    parts: list[tuple[range, tuple[int, ...]]] = [(range(STRIP), halves)]
    if not e.has_avx512:
        parts = [(range(first, first + 4), (half,)) for first in range(0, STRIP, 4) for half in halves]
    least = {half: e.splat(F32(math.inf)) for half in halves}
    for rows, these in parts:
        sums = {(row, half): e.variable(ir.Constant(_SUMS, None)) for row in rows for half in these}
        starts = {row: e.at(strip, b.mul(I64(row), pitch)) for row in rows}
        with e.loop(I64(0), pairs) as pair:
            queries = {half: e.load(panel, b.add(b.mul(pair, I64(PANEL)), I64(half))) for half in these}
            for row in rows:
                value = e.splat(e.scalar(starts[row], pair))
                for half in these:
                    total = sums[row, half]
                    b.store(b.add(b.load(total), _pair_products(e, queries[half], value)), total)
        for (row, half), total in sums.items():
            scale, bias = (e.splat(e.scalar(terms, 2 * row + term)) for term in (0, 1))
            product = b.fmul(b.sitofp(b.load(total), _FLOATS), scale)
            score = e.lanewise("fmuladd", product, e.load(scales, half), bias)
            e.store(score, scores, row * PANEL + half)
            least[half] = b.select(b.fcmp_ordered("<", score, least[half]), score, least[half])
    under = b.fcmp_ordered("<=", e.shuffle(least[0], least[LANES], range(PANEL)), e.load(cutoffs, 0, PANEL))
    return b.zext(b.bitcast(under, I32), I64)
