"""Vector micro-kernels in float64. Workspace rows are padded with zeros to whole vectors; the input's rows are not."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from gpuyard_kernels.cpu.vectors import F64, I32, I64, Emitter, Value, intrinsic, types

SUMS = 8  # partial sums of a true distance
_DOUBLES = ir.VectorType(F64, SUMS)


def _each_vector(e: Emitter, columns: Value, body: Callable[[Value, Value], None]) -> None:
    """Emit `body(start, mask)` for each run of SUMS columns. Only a last, partial run has a mask."""
    b = e.b
    with e.loop(I64(0), b.udiv(columns, I64(SUMS))) as vector:
        body(b.mul(vector, I64(SUMS)), None)
    rest = b.urem(columns, I64(SUMS))
    with b.if_then(b.icmp_signed(">", rest, I64(0))):
        body(b.sub(columns, rest), b.icmp_signed("<", e.constant(I32, range(SUMS)), e.splat(b.trunc(rest, I32), SUMS)))


def held(e: Emitter, value: Value, low: Value, high: Value) -> Value:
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
def hold_in_box(_: Any, row: Any, low: Any, high: Any, columns: Any, out: Any) -> Any:
    """Write to `out` the point of a box that is nearest to a widened row."""

    def emit(*site: Any) -> None:
        e = Emitter(*site)
        row, low, high, columns, out = e.arguments

        def hold(start: Value, mask: Value) -> None:
            e.store(
                held(e, e.load(row, start, SUMS), *(_doubles(e, end, start, mask) for end in (low, high))), out, start
            )

        _each_vector(e, columns, hold)

    return types.void(row, low, high, types.int64, out), emit


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    def emit(*site: Any) -> Value:
        e = Emitter(*site)
        return e.b.cttz(e.arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit
