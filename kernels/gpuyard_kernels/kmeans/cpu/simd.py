"""The vector micro-kernels: tiles of distances, and the conversion of a row into the fast space.

A panel is 16 points stored column by column, so that one vector holds one column of all 16. A tile is 8 rows
against one panel: 8 accumulators, each fed one broadcast value of its row per column. With fewer or narrower
registers than AVX-512's it runs as two halves of 4 rows, so that the accumulators still stay in registers.

Both conversions write the row to `out` with `fill` in place of NaN, prefetch the row `ahead`, and return the row's
squared norm and its squared distance to `centroid`. Their arrays are padded with zeros to whole vectors.
"""

from collections.abc import Callable

from llvmlite import ir

from gpuyard_kernels.cpu.simd import F32, F64, I32, I64, LANES, Double, Emitter, Float, Int, Value, intrinsic, types

TILE_ROWS = 8
_FLOATS = ir.VectorType(F32, LANES)
_INFINITY_BITS = 0x7F800000
# A key's last eight bits hold its place in a run of this many panels.
_RUN_PANELS = 16
_RUN_SLOTS = _RUN_PANELS * LANES
# Undoes the bits that a key drops from a squared distance, and the roundings of its root.
KEY_SLACK = 1 + 2.0**-14
_DOUBLES = ir.VectorType(F64, LANES)
_PAIR = types.UniTuple(types.float32, 2)


def _tile(e: Emitter, rows: list[Value], panel: Value, columns: Value, subtract: bool) -> list[Value]:
    """For each row, a vector of its dot products with the panel's points, or of its squared distances to them."""
    b = e.b
    sums = [e.variable(ir.Constant(_FLOATS, None)) for _ in rows]
    together = TILE_ROWS if e.has_avx512 else TILE_ROWS // 2
    for first in range(0, TILE_ROWS, together):
        with e.loop(I64(0), columns) as column:
            points = e.load(panel, b.mul(column, I64(LANES)))
            for row, total in zip(rows[first : first + together], sums[first:], strict=False):
                value = e.splat(e.scalar(row, column))
                factors = [b.fsub(points, value)] * 2 if subtract else [points, value]
                e.add_product(total, *factors)
    return [b.load(total) for total in sums]


def _merge(e: Emitter, left: tuple[Value, Value], right: tuple[Value, Value]) -> tuple[Value, Value]:
    """Lane by lane, the least and the next least of two such pairs."""
    loser = e.lanewise("smax", left[0], right[0])
    return e.lanewise("smin", left[0], right[0]), e.lanewise("smin", loser, e.lanewise("smin", left[1], right[1]))


def _keep_least(e: Emitter, found: tuple[Value, Value], variables: tuple[Value, Value]) -> None:
    least, runner_up = _merge(e, found, (e.b.load(variables[0]), e.b.load(variables[1])))
    e.b.store(least, variables[0])
    e.b.store(runner_up, variables[1])


def _two_least(e: Emitter, pairs: list[tuple[Value, Value]]) -> tuple[Value, Value]:
    """Each row's two least keys, a row to a lane. Every round halves the lanes of a row and packs two vectors."""
    for half in (8, 4, 2, 1):
        partners = pairs[1::2] or pairs
        low = [lane for lane in range(LANES * min(len(pairs), 2)) if lane // half % 2 == 0]
        high = [lane + half for lane in low]
        pairs = [
            _merge(e, *[(e.shuffle(a[0], z[0], lanes), e.shuffle(a[1], z[1], lanes)) for lanes in (low, high)])
            for a, z in zip(pairs[::2], partners, strict=True)
        ]
    return pairs[0]


@intrinsic(types.void)
def nearest_in_panels(
    e: Emitter, rows: Value, pitch: Int, picked: Value, row_bias: Value, own_slot: Value, panels: Value, bias: Value,
    columns: Int, first: Int, end: Int, found: Value, found_slot: Value,
) -> None:  # fmt: skip
    """For the 8 rows `picked`, the two nearest centroids in a run of panels, leaving out each row's own.

    Panels hold -2c, and the biases hold squared norms less the error bound, so every result is a lower bound.
    `found[:8]` and `found[8:]` get the two distances, and `found_slot` the nearer one's slot. A squared distance
    is compared as an integer whose last bits are replaced by its place, which carries the argmin for free.
    """
    b = e.b
    places = [b.zext(e.scalar(picked, row), I64) for row in range(TILE_ROWS)]
    lanes, far = e.constant(I32, range(LANES)), e.constant(I32, [_INFINITY_BITS] * LANES)
    least, runner_up = (e.variable(e.constant(I32, [_INFINITY_BITS] * TILE_ROWS)) for _ in range(2))
    winner = e.variable(e.constant(I32, [0] * TILE_ROWS))
    starts, never = [e.at(rows, b.mul(place, pitch)) for place in places], e.constant(I32, [2**31 - 1] * LANES)

    def keys_of(run: Value, panel: Value) -> list[tuple[Value, Value]]:
        slot = b.mul(panel, I64(LANES))
        products = _tile(e, starts, e.at(panels, b.mul(slot, columns)), columns, subtract=False)
        slots = b.add(e.splat(b.trunc(slot, I32)), lanes)
        in_run = b.add(e.splat(b.trunc(b.mul(b.sub(panel, run), I64(LANES)), I32)), lanes)
        keys = []
        for place, product in zip(places, products, strict=True):
            square = b.fadd(product, b.fadd(e.load(bias, slot), e.splat(e.scalar(row_bias, place))))
            bits = e.lanewise("smax", b.bitcast(square, lanes.type), e.constant(I32, [0] * LANES))
            key = b.or_(b.and_(bits, e.splat(I32(-_RUN_SLOTS))), in_run)
            is_own = b.icmp_signed("==", slots, e.splat(e.scalar(own_slot, place)))
            keys.append((b.select(is_own, far, key), never))
        return keys

    def finish(run: Value, pairs: list[tuple[Value, Value]]) -> None:
        here = _two_least(e, pairs)
        in_run = b.and_(here[0], e.splat(I32(_RUN_SLOTS - 1), TILE_ROWS))
        slot_here = b.add(in_run, e.splat(b.trunc(b.mul(run, I64(LANES)), I32), TILE_ROWS))
        b.store(b.select(b.icmp_signed("<", here[0], b.load(least)), slot_here, b.load(winner)), winner)
        _keep_least(e, here, (least, runner_up))

    runs = b.udiv(b.add(b.sub(end, first), I64(_RUN_PANELS - 1)), I64(_RUN_PANELS))
    with b.if_else(b.icmp_signed("==", b.sub(end, first), I64(1))) as (one_panel, several):
        with one_panel:
            finish(first, keys_of(first, first))
        with several, e.loop(I64(0), runs) as number:
            run = b.add(first, b.mul(number, I64(_RUN_PANELS)))
            kept = [(e.variable(never), e.variable(never)) for _ in places]
            with e.loop(run, e.lanewise("smin", end, b.add(run, I64(_RUN_PANELS)))) as panel:
                for pair, keys in zip(kept, keys_of(run, panel), strict=True):
                    _keep_least(e, keys, pair)
            finish(run, [(b.load(one), b.load(two)) for one, two in kept])
    both = b.and_(e.shuffle(b.load(least), b.load(runner_up), range(LANES)), e.splat(I32(-_RUN_SLOTS)))
    e.store(e.lanewise("sqrt", b.bitcast(both, _FLOATS)), found, 0)
    e.store(b.load(winner), found_slot, 0)


@intrinsic(types.void)
def squares_to_panel(e: Emitter, rows: Value, panel: Value, columns: Int, out: Value, start: Int, pitch: Int) -> None:
    """Squared distances from 8 packed rows to a panel, 16 at `out.flat[start + row * pitch]` for each row.

    It subtracts before it squares, so it does not cancel far from the origin.
    """
    starts = [e.at(rows, e.b.mul(I64(row), columns)) for row in range(TILE_ROWS)]
    for row, squares in enumerate(_tile(e, starts, panel, columns, subtract=True)):
        e.store(squares, out, e.b.add(start, e.b.mul(I64(row), pitch)))


@intrinsic(types.void)
def products_with_panel(e: Emitter, row: Value, panel: Value, columns: Int, out: Value) -> None:
    """One row's dot products with a panel's points. The row is padded with zeros to whole vectors."""
    b = e.b
    # Four sums, so that none waits for the one before. A column past the end multiplies the last one by zero.
    sums = [e.variable(ir.Constant(_FLOATS, None)) for _ in range(4)]
    with e.loop(I64(0), b.udiv(b.add(columns, I64(3)), I64(4))) as four:
        for offset, total in enumerate(sums):
            column = b.add(b.mul(four, I64(4)), I64(offset))
            points = e.load(panel, b.mul(e.lanewise("smin", column, b.sub(columns, I64(1))), I64(LANES)))
            e.add_product(total, points, e.splat(e.scalar(row, column)))
    one, two, three, last = map(b.load, sums)
    e.store(b.fadd(b.fadd(one, two), b.fadd(three, last)), out, 0)


def _convert(e: Emitter, transform: Callable[[Value, Value], Value], *arguments: Value) -> list[Value]:
    b, (row, ahead, columns, centroid, out) = e.b, arguments
    norm, square = (e.variable(ir.Constant(_FLOATS, None)) for _ in range(2))

    def convert(start: Value, mask: Value) -> None:
        raw = e.load(row, start, mask=mask)
        for line in range(0, LANES, 8 if raw.type.element == F64 else LANES):
            e.prefetch(e.at(ahead, b.add(start, I64(line))))
        value = transform(e.as_floats(raw), start)
        e.store(value, out, start)
        gap = b.fsub(value, e.load(centroid, start))
        e.add_product(norm, value, value)
        e.add_product(square, gap, gap)

    e.each_vector(columns, LANES, convert)
    # Both sums at once: each round halves the lanes of both.
    left, right = b.load(norm), b.load(square)
    for half in (8, 4, 2, 1):
        low = [lane for lane in range(4 * half) if lane // half % 2 == 0]
        left = right = b.fadd(e.shuffle(left, right, low), e.shuffle(left, right, [lane + half for lane in low]))
    return [b.extract_element(left, I32(lane)) for lane in (0, 1)]


def _filled(e: Emitter, value: Value, fill: Value, start: Value) -> Value:
    return e.b.select(e.b.fcmp_unordered("uno", value, value), e.load(fill, start), value)


@intrinsic(_PAIR)
def convert_in_float64(
    e: Emitter, row: Value, ahead: Value, columns: Int, centroid: Value, out: Value, fill: Value, stretch: Double,
    origin: Value, gain: Value,
) -> list[Value]:  # fmt: skip
    """`(row * stretch - origin) * gain`."""
    b = e.b

    def transform(raw: Value, start: Value) -> Value:
        wide = _filled(e, raw if raw.type == _DOUBLES else b.fpext(raw, _DOUBLES), fill, start)
        gap = b.fsub(b.fmul(wide, e.splat(stretch)), e.load(origin, start))
        return b.fptrunc(b.fmul(gap, e.load(gain, start)), _FLOATS)

    return _convert(e, transform, row, ahead, columns, centroid, out)


@intrinsic(_PAIR)
def convert_in_float32(
    e: Emitter, row: Value, ahead: Value, columns: Int, centroid: Value, out: Value, fill: Value, zoom: Float,
    shift: Value,
) -> list[Value]:  # fmt: skip
    """`row * zoom + shift`. With a power of two for `zoom` it rounds once, as the float64 form does."""

    def transform(raw: Value, start: Value) -> Value:
        return _filled(e, e.lanewise("fmuladd", raw, e.splat(zoom), e.load(shift, start)), fill, start)

    return _convert(e, transform, row, ahead, columns, centroid, out)


@intrinsic(types.void)
def round_to_halves(e: Emitter, row: Value, factor: Float, columns: Int, out: Value) -> None:
    """The bits of `row * factor` in float16, which must not overflow. Subnormals become 0. `out` may overlay `row`."""
    b = e.b
    with e.vectors(b.add(columns, I64(LANES - 1))) as start:
        bits = b.bitcast(b.fmul(e.load(row, start), e.splat(factor)), ir.VectorType(I32, LANES))
        # Rebase the exponent, and add half of the last bit that is kept.
        size = b.add(b.and_(bits, e.splat(I32(0x7FFFFFFF))), e.splat(I32(0x1000 - (112 << 23))))
        size = b.select(b.icmp_signed("<", size, e.splat(I32(1 << 23))), e.splat(I32(0)), size)
        sign = b.and_(b.lshr(bits, e.splat(I32(16))), e.splat(I32(0x8000)))
        halves = b.or_(sign, b.lshr(size, e.splat(I32(13))))
        e.store(b.trunc(halves, ir.VectorType(out.type.pointee, LANES)), out, start)
