"""A tile's arithmetic, on LLVM's vector types. A row is a whole number of vectors, and places count floats."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from gpuyard_kernels.cpu.simd import F32, I32, I64, LANES, Emitter, Value, intrinsic, types

GROUP = 4
_ZEROS = ir.Constant(ir.VectorType(F32, LANES), None)


def _all(e: Emitter, value: float) -> Value:
    return e.constant(F32, [value] * LANES)


def _along(e: Emitter, start: Value, index: Value | int, stride: Value | int) -> Value:
    return e.b.add(start, e.b.mul(*(I64(each) if isinstance(each, int) else each for each in (index, stride))))


def _polynomial(e: Emitter, x: Value, coefficients: list[float]) -> Value:
    """Of ascending powers."""
    value = _all(e, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = e.lanewise("fmuladd", value, x, _all(e, coefficient))
    return value


@intrinsic
def score(_: Any, work: Any, order: Any, width: Any) -> Any:
    """The dot products of 4 targets with 4 inputs, as 4 runs of 4 that are LANES apart.

    `order` has the places of the first score, the first target and the first input.
    """

    def emit(*codegen: Any) -> None:
        e = Emitter(*codegen)
        b, (work, order, width) = e.b, e.arguments
        out, *firsts = (e.scalar(order, field) for field in range(3))
        # Without AVX-512, the sums of only two targets fit in the registers, in half vectors.
        at_once, sums = GROUP if e.has_avx512 else 2, []
        lanes = LANES if e.has_avx512 else LANES // 2
        for first in range(0, GROUP, at_once):
            held = [e.variable(e.constant(F32, [0] * lanes)) for _ in range(at_once * GROUP)]
            with e.loop(I64(0), b.udiv(width, I64(lanes))) as vector:
                targets, inputs = (
                    [e.load(work, _along(e, _along(e, start, row, width), vector, lanes), lanes) for row in rows]
                    for start, rows in zip(firsts, (range(first, first + at_once), range(GROUP)), strict=True)
                )
                for at, total in enumerate(held):
                    b.store(e.lanewise("fmuladd", targets[at // GROUP], inputs[at % GROUP], b.load(total)), total)
            sums += [b.load(total) for total in held]
        # Each round halves the lanes that a sum is spread over, and packs two vectors into one.
        for run in (lanes >> power for power in range(1, lanes.bit_length())):
            low = [lane for lane in range(2 * lanes) if not lane & run]
            sums = [
                b.fadd(e.shuffle(*pair, low), e.shuffle(*pair, [lane + run for lane in low]))
                for pair in zip(sums[::2], sums[1::2], strict=True)
            ]
        for target in range(GROUP):
            these = e.shuffle(sums[0], sums[-1], range(GROUP * target, GROUP * (target + 1)))
            e.store(these, work, _along(e, out, target, LANES))

    return types.void(work, order, types.int64), emit


@intrinsic
def mix(_: Any, out: Any, work: Any, order: Any, width: Any) -> Any:
    """Makes 4 rows of `out`, each a weighted sum of the same rows of `work`.

    `order` has the places of the first row made and of the first weight, the weights' strides over the rows made and
    the rows summed, the start and the stop of each of two runs of rows to sum, and the place of row 0.
    """

    def emit(*codegen: Any) -> None:
        e = Emitter(*codegen)
        b, (out, work, order, width) = e.b, e.arguments
        first, weights, made_stride, summed_stride, *runs, rows = (e.scalar(order, field) for field in range(9))

        def make(column: Value, vectors: int) -> None:
            sums = [[e.variable(_ZEROS) for _ in range(vectors)] for _ in range(GROUP)]
            for start, stop in (runs[:2], runs[2:]):
                with e.loop(start, stop) as row:
                    place = _along(e, b.add(rows, column), row, width)
                    values = [e.load(work, _along(e, place, vector, LANES)) for vector in range(vectors)]
                    for made, totals in enumerate(sums):
                        at = _along(e, _along(e, weights, row, summed_stride), made, made_stride)
                        weight = e.splat(e.scalar(work, at))
                        for value, total in zip(values, totals, strict=True):
                            b.store(e.lanewise("fmuladd", weight, value, b.load(total)), total)
            for made, totals in enumerate(sums):
                for vector, total in enumerate(totals):
                    e.store(b.load(total), out, _along(e, _along(e, b.add(first, column), made, width), vector, LANES))

        most = 4 if e.has_avx512 else 1
        whole = b.udiv(width, I64(most * LANES))
        with e.loop(I64(0), whole) as part:
            make(b.mul(part, I64(most * LANES)), most)
        for rest in range(1, most):
            with b.if_then(b.icmp_unsigned("==", b.urem(width, I64(most * LANES)), I64(rest * LANES))):
                make(b.mul(whole, I64(most * LANES)), rest)

    return types.void(out, work, order, types.int64), emit


@intrinsic
def to_slopes(_: Any, work: Any, scores: Any, weights: Any, stride: Any, count: Any, sign: Any) -> Any:
    """Turns `count` vectors of scores into weighted slopes of log sigmoid(sign x score), and returns their loss."""

    def emit(*codegen: Any) -> Value:
        e = Emitter(*codegen)
        b, (work, scores, weights, stride, count, sign) = e.b, e.arguments
        sign, one, loss = e.splat(sign), _all(e, 1), e.variable(_ZEROS)
        with e.loop(I64(0), count) as target:
            place, weight = _along(e, scores, target, LANES), e.load(work, _along(e, weights, target, stride))
            margin = b.fmul(sign, e.load(work, place))
            size, right = e.lanewise("fabs", margin), b.fcmp_ordered(">", margin, _ZEROS)
            # exp(-size), as the 32nd power of a series. NaN passes through into the loss.
            held = b.select(b.fcmp_ordered(">", size, _all(e, 16)), _all(e, 16), size)
            odds = _polynomial(e, held, [(-1 / 32) ** power / math.factorial(power) for power in range(6)])
            for _ in range(5):
                odds = b.fmul(odds, odds)
            miss = b.fdiv(b.select(right, odds, one), b.fadd(one, odds))
            e.store(b.fmul(b.fmul(sign, weight), miss), work, place)
            # log(1 + odds) is twice the inverse hyperbolic tangent of this.
            ratio = b.fdiv(odds, b.fadd(odds, _all(e, 2)))
            soft = b.fmul(ratio, _polynomial(e, b.fmul(ratio, ratio), [2, 2 / 3, 2 / 5, 2 / 7]))
            b.store(e.lanewise("fmuladd", weight, b.fadd(soft, b.select(right, _ZEROS, size)), b.load(loss)), loss)
        return e.total(b.load(loss))

    return types.float32(work, *[types.int64] * 4, types.float32), emit


@intrinsic
def weigh(_: Any, work: Any, near: Any, closeness: Any, span: Any, lines: Any, window: Any) -> Any:
    """For each word of a span, writes a vector at `near`: its weight for each word of the tile, 0 on another line.

    The vector after those has their sum. `lines` starts with the span.
    """

    def emit(*codegen: Any) -> None:
        e = Emitter(*codegen)
        b, (work, near, closeness, span, lines, window) = e.b, e.arguments
        own, total = e.load(lines, window), e.variable(_ZEROS)
        real = b.icmp_signed(">=", own, e.splat(I32(0)))
        with e.loop(I64(0), span) as word:
            same = b.and_(real, b.icmp_signed("==", own, e.splat(e.scalar(lines, word))))
            weights = b.select(same, e.load(closeness, b.mul(word, I64(LANES))), _ZEROS)
            e.store(weights, work, _along(e, near, word, LANES))
            b.store(b.fadd(b.load(total), weights), total)
        e.store(b.load(total), work, _along(e, near, span, LANES))

    return types.void(work, types.int64, closeness, types.int64, lines, types.int64), emit


@contextmanager
def _across(e: Emitter, width: Value, *starts: Value) -> Iterator[list[Value]]:
    """A loop over the vectors of rows that start at these places."""
    with e.loop(I64(0), e.b.udiv(width, I64(LANES))) as vector:
        yield [_along(e, start, vector, LANES) for start in starts]


@intrinsic
def copy_row(_: Any, out: Any, to: Any, values: Any, start: Any, width: Any) -> Any:
    def emit(*codegen: Any) -> None:
        e = Emitter(*codegen)
        out, to, values, start, width = e.arguments
        with _across(e, width, to, start) as (there, here):
            e.store(e.load(values, here), out, there)

    return types.void(out, types.int64, values, types.int64, types.int64), emit


@intrinsic
def add_row(_: Any, values: Any, to: Any, start: Any, width: Any) -> Any:
    def emit(*codegen: Any) -> None:
        e = Emitter(*codegen)
        values, to, start, width = e.arguments
        with _across(e, width, to, start) as (there, here):
            e.store(e.b.fadd(e.load(values, there), e.load(values, here)), values, there)

    return types.void(values, types.int64, types.int64, types.int64), emit


@intrinsic
def move_row(_: Any, out: Any, to: Any, values: Any, start: Any, width: Any, factor: Any, most: Any) -> Any:
    """Adds `factor` times a row of `values` to a row of `out`, each value held within `most` of 0."""

    def emit(*codegen: Any) -> None:
        e = Emitter(*codegen)
        b, (out, to, values, start, width, factor, most) = e.b, e.arguments
        with _across(e, width, to, start) as (there, here):
            move = b.fmul(e.splat(factor), e.load(values, here))
            for beyond, limit in ((">", e.splat(most)), ("<", e.splat(b.fneg(most)))):
                move = b.select(b.fcmp_ordered(beyond, move, limit), limit, move)
            e.store(b.fadd(e.load(out, there), move), out, there)

    return types.void(out, types.int64, values, types.int64, types.int64, types.float32, types.float32), emit


@intrinsic
def prefetch_row(_: Any, values: Any, start: Any, width: Any) -> Any:
    def emit(*codegen: Any) -> None:
        e = Emitter(*codegen)
        values, start, width = e.arguments
        with _across(e, width, start) as (here,):
            e.prefetch(e.at(values, here))

    return types.void(values, types.int64, types.int64), emit
