"""The vector micro-kernels.

A panel is 16 points stored column by column, so that one vector holds one column of all 16. A tile is 8 rows
against one panel: 8 accumulators, each fed one broadcast value of its row per column. With fewer or narrower
registers than AVX-512's it runs as two halves of 4 rows, so that the accumulators still stay in registers.
"""

from typing import Any

from llvmlite import ir

from gpuyard_kernels.cpu.vectors import F32, I32, I64, LANES, Emitter, Value, intrinsic, types

TILE_ROWS = 8
_FLOATS = ir.VectorType(F32, LANES)
_INFINITY_BITS = 0x7F800000
# A key's last eight bits hold its place in a run of this many panels.
_RUN_PANELS = 16
_RUN_SLOTS = _RUN_PANELS * LANES
# Undoes the bits that a key drops from a squared distance, and the roundings of its root.
KEY_SLACK = 1 + 2.0**-14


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
                b.store(e.lanewise("fmuladd", *factors, b.load(total)), total)
    return [b.load(total) for total in sums]


def _merge(e: Emitter, left: tuple[Value, Value], right: tuple[Value, Value]) -> tuple[Value, Value]:
    """Lane by lane, the least and the next least of two such pairs."""
    loser = e.lanewise("smax", left[0], right[0])
    return e.lanewise("smin", left[0], right[0]), e.lanewise("smin", loser, e.lanewise("smin", left[1], right[1]))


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


@intrinsic
def nearest_in_panels(
    _: Any, rows: Any, pitch: Any, picked: Any, row_bias: Any, own_slot: Any,
    panels: Any, bias: Any, columns: Any, first_panel: Any, end_panel: Any, found: Any, found_slot: Any,
) -> Any:  # fmt: skip
    """For the 8 rows `picked`, the two nearest centroids in a run of panels, leaving out each row's own.

    Panels hold -2c, and the biases hold squared norms less the error bound, so every result is a lower bound.
    `found[:8]` and `found[8:]` get the two distances, and `found_slot` the nearer one's slot. A squared distance
    is compared as an integer whose last bits are replaced by its place, which carries the argmin for free.
    """

    def emit(*site: Any) -> None:
        e = Emitter(*site)
        b = e.b
        rows, pitch, picked, row_bias, own_slot, panels, bias, columns, first, end, found, found_slot = e.arguments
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
            here, before = _two_least(e, pairs), (b.load(least), b.load(runner_up))
            in_run = b.and_(here[0], e.splat(I32(_RUN_SLOTS - 1), TILE_ROWS))
            slot_here = b.add(in_run, e.splat(b.trunc(b.mul(run, I64(LANES)), I32), TILE_ROWS))
            b.store(b.select(b.icmp_signed("<", here[0], before[0]), slot_here, b.load(winner)), winner)
            for value, variable in zip(_merge(e, here, before), (least, runner_up), strict=True):
                b.store(value, variable)

        runs = b.udiv(b.add(b.sub(end, first), I64(_RUN_PANELS - 1)), I64(_RUN_PANELS))
        with b.if_else(b.icmp_signed("==", b.sub(end, first), I64(1))) as (one_panel, several):
            with one_panel:
                finish(first, keys_of(first, first))
            with several, e.loop(I64(0), runs) as number:
                run = b.add(first, b.mul(number, I64(_RUN_PANELS)))
                kept = [(e.variable(never), e.variable(never)) for _ in places]
                with e.loop(run, e.lanewise("smin", end, b.add(run, I64(_RUN_PANELS)))) as panel:
                    for pair, keys in zip(kept, keys_of(run, panel), strict=True):
                        for value, variable in zip(
                            _merge(e, keys, (b.load(pair[0]), b.load(pair[1]))), pair, strict=True
                        ):
                            b.store(value, variable)
                finish(run, [(b.load(one), b.load(two)) for one, two in kept])
        both = b.and_(e.shuffle(b.load(least), b.load(runner_up), range(LANES)), e.splat(I32(-_RUN_SLOTS)))
        e.store(e.lanewise("sqrt", b.bitcast(both, _FLOATS)), found, 0)
        e.store(b.load(winner), found_slot, 0)

    whole = types.int64
    kinds = (rows, whole, picked, row_bias, own_slot, panels, bias, whole, whole, whole, found, found_slot)
    return types.void(*kinds), emit


@intrinsic
def squares_to_panel(_: Any, rows: Any, panel: Any, columns: Any, out: Any, start: Any, pitch: Any) -> Any:
    """Squared distances from 8 packed rows to a panel, 16 at `out.flat[start + row * pitch]` for each row.

    It subtracts before it squares, so it does not cancel far from the origin.
    """

    def emit(*site: Any) -> None:
        e = Emitter(*site)
        rows, panel, columns, out, start, pitch = e.arguments
        starts = [e.at(rows, e.b.mul(I64(row), columns)) for row in range(TILE_ROWS)]
        for row, squares in enumerate(_tile(e, starts, panel, columns, subtract=True)):
            e.store(squares, out, e.b.add(start, e.b.mul(I64(row), pitch)))

    return types.void(rows, panel, types.int64, out, types.int64, types.int64), emit


@intrinsic
def products_with_panel(_: Any, row: Any, panel: Any, columns: Any, out: Any) -> Any:
    """One row's dot products with a panel's points. The row is padded with zeros to whole vectors."""

    def emit(*site: Any) -> None:
        e = Emitter(*site)
        b = e.b
        row, panel, columns, out = e.arguments
        # Four sums, so that none waits for the one before. A column past the end multiplies the last one by zero.
        sums = [e.variable(ir.Constant(_FLOATS, None)) for _ in range(4)]
        with e.loop(I64(0), b.udiv(b.add(columns, I64(3)), I64(4))) as four:
            for offset, total in enumerate(sums):
                column = b.add(b.mul(four, I64(4)), I64(offset))
                points = e.load(panel, b.mul(e.lanewise("smin", column, b.sub(columns, I64(1))), I64(LANES)))
                b.store(e.lanewise("fmuladd", points, e.splat(e.scalar(row, column)), b.load(total)), total)
        one, two, three, last = map(b.load, sums)
        e.store(b.fadd(b.fadd(one, two), b.fadd(three, last)), out, 0)

    return types.void(row, panel, types.int64, out), emit
