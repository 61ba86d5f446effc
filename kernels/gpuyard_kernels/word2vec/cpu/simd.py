"""A tile's arithmetic, on LLVM's vector types. A row is a whole number of vectors, and places count floats."""

import math

from llvmlite import ir

from gpuyard_kernels.cpu.simd import F32, I32, I64, LANES, Emitter, Float, Int, Value, intrinsic, types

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


@intrinsic(types.void)
def score(e: Emitter, work: Value, order: Value, width: Int) -> None:
    """The dot products of 4 targets with 4 inputs, as 4 runs of 4 that are LANES apart.

    `order` has the places of the first score, the first target and the first input.
    """
    b = e.b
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
                e.add_product(total, targets[at // GROUP], inputs[at % GROUP])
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


@intrinsic(types.void)
def mix(e: Emitter, out: Value, work: Value, order: Value, width: Int) -> None:
    """Makes 4 rows of `out`, each a weighted sum of the same rows of `work`.

    `order` has the places of the first row made and of the first weight, the weights' strides over the rows made and
    the rows summed, the start and the stop of each of two runs of rows to sum, and the place of row 0.
    """
    b = e.b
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
                        e.add_product(total, weight, value)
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


@intrinsic(types.float32)
def to_slopes(e: Emitter, work: Value, scores: Int, weights: Int, stride: Int, count: Int, sign: Float) -> Value:
    """Turns `count` vectors of scores into weighted slopes of log sigmoid(sign x score), and returns their loss."""
    b = e.b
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
        e.add_product(loss, weight, b.fadd(soft, b.select(right, _ZEROS, size)))
    return e.total(b.load(loss))


@intrinsic(types.void)
def weigh(e: Emitter, work: Value, near: Int, closeness: Value, span: Int, lines: Value, window: Int) -> None:
    """For each word of a span, writes a vector at `near`: its weight for each word of the tile, 0 on another line.

    The vector after those has their sum. `lines` starts with the span.
    """
    b = e.b
    own, total = e.load(lines, window), e.variable(_ZEROS)
    real = b.icmp_signed(">=", own, e.splat(I32(0)))
    with e.loop(I64(0), span) as word:
        same = b.and_(real, b.icmp_signed("==", own, e.splat(e.scalar(lines, word))))
        weights = b.select(same, e.load(closeness, b.mul(word, I64(LANES))), _ZEROS)
        e.store(weights, work, _along(e, near, word, LANES))
        b.store(b.fadd(b.load(total), weights), total)
    e.store(b.load(total), work, _along(e, near, span, LANES))


@intrinsic(types.void)
def copy_row(e: Emitter, out: Value, to: Int, values: Value, start: Int, width: Int) -> None:
    with e.vectors(width) as column:
        e.store(e.load(values, e.b.add(start, column)), out, e.b.add(to, column))


@intrinsic(types.void)
def add_row(e: Emitter, values: Value, to: Int, start: Int, width: Int) -> None:
    with e.vectors(width) as column:
        there, here = e.b.add(to, column), e.b.add(start, column)
        e.store(e.b.fadd(e.load(values, there), e.load(values, here)), values, there)


@intrinsic(types.void)
def move_row(
    e: Emitter, out: Value, to: Int, values: Value, start: Int, width: Int, factor: Float, most: Float
) -> None:
    """Adds `factor` times a row of `values` to a row of `out`, each value held within `most` of 0."""
    b = e.b
    with e.vectors(width) as column:
        there, here = b.add(to, column), b.add(start, column)
        move = b.fmul(e.splat(factor), e.load(values, here))
        for beyond, limit in ((">", e.splat(most)), ("<", e.splat(b.fneg(most)))):
            move = b.select(b.fcmp_ordered(beyond, move, limit), limit, move)
        e.store(b.fadd(e.load(out, there), move), out, there)


@intrinsic(types.void)
def prefetch_row(e: Emitter, values: Value, start: Int, width: Int) -> None:
    with e.vectors(width) as column:
        e.prefetch(e.at(values, e.b.add(start, column)))
