"""The vector micro-kernels. Workspace rows are padded with zeros to whole vectors; the input's rows are not."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from gpuyard_kernels.cpu.vectors import F32, F64, I32, I64, LANES, Emitter, Value, intrinsic, types
from gpuyard_kernels.kmeans.rounding import TOP_EXPONENT

STRIP = 12  # rows of a tile
PANEL = 2 * LANES  # its queries, stored column by column
SUMS = 8  # partial sums of a true distance
_FLOATS, _DOUBLES = ir.VectorType(F32, LANES), ir.VectorType(F64, SUMS)


def _each_vector(e: Emitter, columns: Value, body: Callable[[Value, Value], None]) -> None:
    """Emit `body(start, mask)` for each run of SUMS columns. Only a last, partial run has a mask."""
    b = e.b
    with e.loop(I64(0), b.udiv(columns, I64(SUMS))) as vector:
        body(b.mul(vector, I64(SUMS)), None)
    rest = b.urem(columns, I64(SUMS))
    with b.if_then(b.icmp_signed(">", rest, I64(0))):
        body(b.sub(columns, rest), b.icmp_signed("<", e.constant(I32, range(SUMS)), e.splat(b.trunc(rest, I32), SUMS)))


def _doubles(e: Emitter, row: Value, start: Value, mask: Value) -> Value:
    raw = e.load(row, start, SUMS, mask)
    return raw if raw.type.element == F64 else e.b.fpext(raw, _DOUBLES)


def _ordered_total(e: Emitter, sums: Value) -> Value:
    """In the order of the card's shuffles, so that both devices give the same bits."""
    for half in (4, 2, 1):
        sums = e.b.fadd(e.shuffle(sums, sums, range(half)), e.shuffle(sums, sums, range(half, 2 * half)))
    return e.b.extract_element(sums, I32(0))


def _summing(term: Callable[[Emitter, Value, Value, Value], Value]) -> Callable[..., Any]:
    def total(_: Any, left: Any, right: Any, columns: Any, scale: Any) -> Any:
        def emit(*site: Any) -> Value:
            e = Emitter(*site)
            left, right, columns, scale = e.arguments
            sums = e.variable(ir.Constant(_DOUBLES, None))

            def add(start: Value, mask: Value) -> None:
                value = term(e, _doubles(e, left, start, mask), _doubles(e, right, start, mask), e.splat(scale, SUMS))
                e.b.store(e.b.fadd(e.b.load(sums), value), sums)

            _each_vector(e, columns, add)
            return _ordered_total(e, e.b.load(sums))

        return types.float64(left, right, types.int64, types.float64), emit

    return intrinsic(total)


def _squared_gap(e: Emitter, left: Value, right: Value, scale: Value) -> Value:
    gap = e.b.fmul(e.b.fsub(left, right), scale)
    return e.b.fmul(gap, gap)


# Each takes (left, right, columns, scale). Nothing is fused, for a fused sum would tell (a, b) from (b, a).
sum_of_squared_gaps = _summing(_squared_gap)
sum_of_products = _summing(lambda e, left, right, scale: e.b.fmul(e.b.fmul(left, right), scale))


@intrinsic
def widen(_: Any, row: Any, ahead: Any, columns: Any, out: Any) -> Any:
    """Write a float32 or float64 row to `out` in float64, and prefetch the row `ahead`.

    Returns the largest size of a value that is not NaN, and whether one is NaN.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        e = Emitter(context, builder, signature, arguments)
        b = e.b
        row, ahead, columns, out = e.arguments
        peak, total = (e.variable(ir.Constant(_DOUBLES, None)) for _ in range(2))

        def copy(start: Value, mask: Value) -> None:
            e.prefetch(e.at(ahead, start))
            values = _doubles(e, row, start, mask)
            e.store(values, out, start)
            sizes = e.lanewise("fabs", values)
            b.store(b.select(b.fcmp_ordered(">", sizes, b.load(peak)), sizes, b.load(peak)), peak)
            b.store(b.fadd(b.load(total), sizes), total)

        _each_vector(e, columns, copy)
        largest = e.call(f"llvm.vector.reduce.fmax.v{SUMS}f64", F64, b.load(peak), fastmath=("nnan",))
        unordered = b.bitcast(b.fcmp_unordered("uno", b.load(total), b.load(total)), ir.IntType(SUMS))
        missing = b.icmp_unsigned("!=", unordered, unordered.type(0))
        return context.make_tuple(b, signature.return_type, [largest, missing])

    return types.Tuple((types.float64, types.boolean))(row, ahead, types.int64, out), emit


@intrinsic
def to_fast_space(_: Any, row: Any, origin: Any, padded_columns: Any, gain: Any, out: Any) -> Any:
    """Write a widened row to `out` in the fast space, and return its squared norm there."""

    def emit(*site: Any) -> Value:
        e = Emitter(*site)
        b = e.b
        row, origin, columns, gain, out = e.arguments
        norm = e.variable(ir.Constant(_FLOATS, None))
        with e.loop(I64(0), b.udiv(columns, I64(LANES))) as vector:
            start = b.mul(vector, I64(LANES))
            value = b.fptrunc(b.fmul(b.fsub(e.load(row, start), e.load(origin, start)), e.splat(gain)), _FLOATS)
            for inside, sign in (("<", 1), (">", -1)):
                wall = e.splat(F32(sign * 2.0**TOP_EXPONENT))
                value = b.select(b.fcmp_ordered(inside, value, wall), value, wall)
            e.store(value, out, start)
            b.store(e.lanewise("fmuladd", value, value, b.load(norm)), norm)
        return e.total(b.load(norm))

    return types.float32(row, origin, types.int64, types.float64, out), emit


@intrinsic
def score_tile(_: Any, strip: Any, pitch: Any, bias: Any, panel: Any, columns: Any, bars: Any, scores: Any) -> Any:
    """Fill `scores`, STRIP x PANEL, with each row's bias plus its product with each query.

    Returns a bit for each query that has a score at or under its bar. The 24 accumulators fill AVX-512's registers;
    with fewer or narrower ones the tile runs in four parts.
    """

    def emit(*site: Any) -> Value:
        e = Emitter(*site)
        b = e.b
        strip, pitch, bias, panel, columns, bars, scores = e.arguments
        halves = (0, LANES)
        parts: list[tuple[range, tuple[int, ...]]] = [(range(STRIP), halves)]
        if not e.has_avx512:
            parts = [(range(first, first + STRIP // 2), (half,)) for first in (0, STRIP // 2) for half in halves]
        least = {half: e.splat(F32(float("inf"))) for half in halves}
        for rows, these in parts:
            sums = {(row, half): e.variable(ir.Constant(_FLOATS, None)) for row in rows for half in these}
            starts = {row: e.at(strip, b.mul(I64(row), pitch)) for row in rows}
            with e.loop(I64(0), columns) as column:
                queries = {half: e.load(panel, b.add(b.mul(column, I64(PANEL)), I64(half))) for half in these}
                for row in rows:
                    value = e.splat(e.scalar(starts[row], column))
                    for half in these:
                        b.store(e.lanewise("fmuladd", queries[half], value, b.load(sums[row, half])), sums[row, half])
            for (row, half), total in sums.items():
                score = b.fadd(b.load(total), e.splat(e.scalar(bias, row)))
                e.store(score, scores, row * PANEL + half)
                least[half] = b.select(b.fcmp_ordered("<", score, least[half]), score, least[half])
        under = b.fcmp_ordered("<=", e.shuffle(least[0], least[LANES], range(PANEL)), e.load(bars, 0, PANEL))
        return b.zext(b.bitcast(under, I32), I64)

    return types.int64(strip, types.int64, bias, panel, types.int64, bars, scores), emit


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    def emit(*site: Any) -> Value:
        e = Emitter(*site)
        return e.b.cttz(e.arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit
