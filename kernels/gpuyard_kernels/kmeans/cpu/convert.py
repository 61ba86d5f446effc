"""Vector code that takes a row into the fast space.

Both conversions write the row to `out` with `fill` in place of NaN, prefetch the row `ahead`, and return the row's
squared norm and its squared distance to `centroid`. Their arrays are padded with zeros to whole vectors.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from gpuyard_kernels.cpu.vectors import F32, F64, I32, I64, LANES, Emitter, Value, intrinsic, types

_FLOATS = ir.VectorType(F32, LANES)
_DOUBLES = ir.VectorType(F64, LANES)
_PAIR = types.UniTuple(types.float32, 2)


def _convert(e: Emitter, transform: Callable[[Value, Value], Value]) -> list[Value]:
    b = e.b
    row, ahead, columns, centroid, out = e.arguments[:5]
    norm, square = (e.variable(ir.Constant(_FLOATS, None)) for _ in range(2))

    def convert(start: Value, mask: Value) -> None:
        raw = e.load(row, start, mask=mask)
        for line in range(0, LANES, 8 if raw.type.element == F64 else LANES):
            e.prefetch(e.at(ahead, b.add(start, I64(line))))
        value = transform(e.as_floats(raw), start)
        e.store(value, out, start)
        gap = b.fsub(value, e.load(centroid, start))
        b.store(e.lanewise("fmuladd", value, value, b.load(norm)), norm)
        b.store(e.lanewise("fmuladd", gap, gap, b.load(square)), square)

    with e.loop(I64(0), b.udiv(columns, I64(LANES))) as vector:
        convert(b.mul(vector, I64(LANES)), None)
    rest = b.urem(columns, I64(LANES))
    with b.if_then(b.icmp_signed(">", rest, I64(0))):
        inside = b.icmp_signed("<", e.constant(I32, range(LANES)), e.splat(b.trunc(rest, I32)))
        convert(b.sub(columns, rest), inside)
    # Both sums at once: each round halves the lanes of both.
    left, right = b.load(norm), b.load(square)
    for half in (8, 4, 2, 1):
        low = [lane for lane in range(4 * half) if lane // half % 2 == 0]
        left = right = b.fadd(e.shuffle(left, right, low), e.shuffle(left, right, [lane + half for lane in low]))
    return [b.extract_element(left, I32(lane)) for lane in (0, 1)]


def _filled(e: Emitter, value: Value, fill: Value, start: Value) -> Value:
    return e.b.select(e.b.fcmp_unordered("uno", value, value), e.load(fill, start), value)


@intrinsic
def convert_in_float64(
    _: Any, row: Any, ahead: Any, columns: Any, centroid: Any, out: Any, fill: Any, stretch: Any, origin: Any, gain: Any
) -> Any:
    """`(row * stretch - origin) * gain`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        e = Emitter(context, builder, signature, arguments)
        b = e.b
        fill, stretch, origin, gain = e.arguments[5:]

        def transform(raw: Value, start: Value) -> Value:
            wide = _filled(e, raw if raw.type == _DOUBLES else b.fpext(raw, _DOUBLES), fill, start)
            gap = b.fsub(b.fmul(wide, e.splat(stretch)), e.load(origin, start))
            return b.fptrunc(b.fmul(gap, e.load(gain, start)), _FLOATS)

        return context.make_tuple(b, _PAIR, _convert(e, transform))

    return _PAIR(row, ahead, types.int64, centroid, out, fill, types.float64, origin, gain), emit


@intrinsic
def convert_in_float32(
    _: Any, row: Any, ahead: Any, columns: Any, centroid: Any, out: Any, fill: Any, zoom: Any, shift: Any
) -> Any:
    """`row * zoom + shift`. With a power of two for `zoom` it rounds once, as the float64 form does."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        e = Emitter(context, builder, signature, arguments)
        fill, zoom, shift = e.arguments[5:]

        def transform(raw: Value, start: Value) -> Value:
            return _filled(e, e.lanewise("fmuladd", raw, e.splat(zoom), e.load(shift, start)), fill, start)

        return context.make_tuple(e.b, _PAIR, _convert(e, transform))

    return _PAIR(row, ahead, types.int64, centroid, out, fill, types.float32, shift), emit


@intrinsic
def round_to_halves(_: Any, row: Any, factor: Any, columns: Any, out: Any) -> Any:
    """The bits of `row * factor` in float16, which must not overflow. Subnormals become 0. `out` may overlay `row`."""

    def emit(*site: Any) -> None:
        e = Emitter(*site)
        b = e.b
        row, factor, columns, out = e.arguments
        with e.loop(I64(0), b.udiv(b.add(columns, I64(LANES - 1)), I64(LANES))) as vector:
            start = b.mul(vector, I64(LANES))
            bits = b.bitcast(b.fmul(e.load(row, start), e.splat(factor)), ir.VectorType(I32, LANES))
            # Rebase the exponent, and add half of the last bit that is kept.
            size = b.add(b.and_(bits, e.splat(I32(0x7FFFFFFF))), e.splat(I32(0x1000 - (112 << 23))))
            size = b.select(b.icmp_signed("<", size, e.splat(I32(1 << 23))), e.splat(I32(0)), size)
            sign = b.and_(b.lshr(bits, e.splat(I32(16))), e.splat(I32(0x8000)))
            e.store(
                b.trunc(b.or_(sign, b.lshr(size, e.splat(I32(13)))), ir.VectorType(out.type.pointee, LANES)), out, start
            )

    return types.void(row, types.float32, types.int64, out), emit
