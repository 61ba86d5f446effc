"""Building blocks for Numba intrinsics on LLVM's vector types.

LLVM lowers a 16-lane vector to whatever the machine has: one AVX-512 register, two of AVX2 or four of NEON.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, TypeAlias, get_args

import numba.core.cgutils
import numba.core.types
import numba.extending
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

# Numba's extension API has no type annotations.
cgutils: Any = numba.core.cgutils
types: Any = numba.core.types
_extending: Any = numba.extending

LANES = 16
F32, F64, I8, I32, I64 = ir.FloatType(), ir.DoubleType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
Value = Any
# An intrinsic's argument is cast to one of these if its parameter says so.
Int: TypeAlias = Annotated[Value, types.int64]
Float: TypeAlias = Annotated[Value, types.float32]
Double: TypeAlias = Annotated[Value, types.float64]


def aligned_zeros(*shape: int) -> NDArray[np.float32]:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = math.prod(shape)
    spare = np.zeros(size + LANES, np.float32)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + size].reshape(shape)


def aligned_doubles(*shape: int) -> NDArray[np.float64]:
    return aligned_zeros(*shape[:-1], 2 * shape[-1]).view(np.float64)


def private_doubles(*shape: int) -> NDArray[np.float64]:
    """Workspace that shares no cache line with another thread's."""
    return np.empty(math.prod(shape) + 2 * LANES)[LANES:-LANES].reshape(shape)


def _suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


class Emitter:
    """An LLVM builder with the vector operations that it lacks."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.b = context, builder
        features = context.codegen().magic_tuple()[2]
        self.has_avx512, self.has_halves = "+avx512f" in features, "+f16c" in features

    def call(self, name: str, result: Any, *values: Value, fastmath: Sequence[str] = ()) -> Value:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), values, fastmath=fastmath)

    def lanewise(self, operation: str, *values: Value) -> Value:
        """One of LLVM's operations whose result has the type of its arguments: fmuladd, sqrt, smin, ..."""
        return self.call(f"llvm.{operation}.{_suffix(values[0].type)}", values[0].type, *values)

    def total(self, vector: Value) -> Value:
        element = vector.type.element
        name = f"llvm.vector.reduce.fadd.{_suffix(vector.type)}"
        return self.call(name, element, element(-0.0), vector, fastmath=("reassoc",))

    def constant(self, element: Any, values: Sequence[float]) -> Value:
        return ir.Constant(ir.VectorType(element, len(values)), list(values))

    def shuffle(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        return self.b.shuffle_vector(left, right, self.constant(I32, lanes))

    def splat(self, scalar: Value, lanes: int = LANES) -> Value:
        one = self.b.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined), scalar, I32(0))
        return self.shuffle(one, one, [0] * lanes)

    def at(self, pointer: Value, index: Value | int) -> Value:
        return self.b.gep(pointer, [I64(index) if isinstance(index, int) else index])

    def scalar(self, pointer: Value, index: Value | int) -> Value:
        return self.b.load(self.at(pointer, index))

    def load(self, pointer: Value, index: Value | int, lanes: int = LANES, mask: Value = None) -> Value:
        """`lanes` values from `pointer[index]` on. Lanes outside `mask` are not read, and come as 0."""
        kind = ir.VectorType(pointer.type.pointee, lanes)
        place = self.b.bitcast(self.at(pointer, index), kind.as_pointer())
        if mask is None:
            return self.b.load(place, align=1)
        return self.call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, place, I32(1), mask, ir.Constant(kind, None))

    def as_floats(self, vector: Value) -> Value:
        """From a vector of unsigned bytes, or of the bits of float16s. Floats stay as they are."""
        b, lanes = self.b, vector.type.count
        floats, words = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
        if not isinstance(vector.type.element, ir.IntType):
            return vector
        if vector.type.element == I8:
            return b.uitofp(vector, floats)
        if self.has_halves:
            return b.fpext(b.bitcast(vector, ir.VectorType(ir.HalfType(), lanes)), floats)
        # LLVM would call a library that may be missing. The bits only have to move, and the exponent be rebased.
        bits = b.and_(b.shl(b.sext(vector, words), self.splat(I32(13), lanes)), self.splat(I32(-0x70002000), lanes))
        top = self.splat(I32(0x0F800000), lanes)
        special = b.bitcast(b.or_(bits, self.splat(I32(0x7F800000), lanes)), floats)
        finite = b.fmul(b.bitcast(bits, floats), self.splat(F32(2.0**112), lanes))
        return b.select(b.icmp_signed("==", b.and_(bits, top), top), special, finite)

    def store(self, vector: Value, pointer: Value, index: Value | int) -> None:
        self.b.store(vector, self.b.bitcast(self.at(pointer, index), vector.type.as_pointer()), align=1)

    def prefetch(self, pointer: Value) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), self.b.bitcast(pointer, I8.as_pointer()), I32(0), I32(3), I32(1))

    def variable(self, initial: Value) -> Value:
        """A place that a loop may update; LLVM keeps it in a register."""
        return cgutils.alloca_once_value(self.b, initial)

    def add_product(self, variable: Value, left: Value, right: Value) -> None:
        self.b.store(self.lanewise("fmuladd", left, right, self.b.load(variable)), variable)

    @contextmanager
    def loop(self, start: Value, stop: Value) -> Iterator[Value]:
        with cgutils.for_range(self.b, stop, start=start) as loop:
            yield loop.index

    @contextmanager
    def vectors(self, columns: Value, lanes: int = LANES) -> Iterator[Value]:
        """A loop over the start of each whole run of `lanes` columns."""
        with self.loop(I64(0), self.b.udiv(columns, I64(lanes))) as vector:
            yield self.b.mul(vector, I64(lanes))

    def each_vector(self, columns: Value, lanes: int, body: Callable[[Value, Value], None]) -> None:
        """Emit `body(start, mask)` for each run of `lanes` columns. Only a last, partial run has a mask."""
        b = self.b
        with self.vectors(columns, lanes) as start:
            body(start, None)
        rest = b.urem(columns, I64(lanes))
        with b.if_then(b.icmp_signed(">", rest, I64(0))):
            inside = b.icmp_signed("<", self.constant(I32, range(lanes)), self.splat(b.trunc(rest, I32), lanes))
            body(b.sub(columns, rest), inside)


def intrinsic(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Let kernels call `emit(e, *arguments)`, which writes LLVM code. Arrays arrive as pointers; a list is a tuple."""

    def define(emit: Callable[..., Any]) -> Any:
        _, *casts = (get_args(each.annotation)[1:] for each in inspect.signature(emit).parameters.values())

        def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Value]) -> Value:
            values = [
                context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                for kind, value in zip(signature.args, arguments, strict=True)
            ]
            made = emit(Emitter(context, builder), *values)
            return context.make_tuple(builder, result, made) if isinstance(made, list) else made

        @functools.wraps(emit)
        def typed(_: Any, *given: Any) -> Any:
            return result(*(cast[0] if cast else kind for cast, kind in zip(casts, given, strict=True))), generate

        return _extending.intrinsic(typed)

    return define


@intrinsic(types.int64)
def claim(e: Emitter, counter: Value) -> Value:
    """Add one to `counter[0]` atomically and return what it held: how threads share out blocks."""
    return e.b.atomic_rmw("add", counter, I64(1), "monotonic")


@intrinsic(types.int64)
def pick_where_at_most(e: Emitter, lows: Value, highs: Value, count: Int, values: Value, out: Value) -> Value:
    """List in `out` the 32-bit `values[i]` for which `lows[i] <= highs[i]`, and return how many there are.

    `count` is a multiple of LANES, and `out` has room for one vector more than is listed.
    """
    b = e.b
    listed = e.variable(I64(0))
    with e.vectors(count) as start:
        mask = b.fcmp_ordered("<=", e.load(lows, start), e.load(highs, start))
        bits = b.zext(b.bitcast(mask, ir.IntType(LANES)), I64)
        if e.has_avx512:
            these = e.load(values, start)
            e.store(e.call("llvm.x86.avx512.mask.compress.v16i32", these.type, these, these, mask), out, b.load(listed))
            b.store(b.add(b.load(listed), b.ctpop(bits)), listed)
        else:
            with b.if_then(b.icmp_unsigned("!=", bits, I64(0))):
                for lane in range(LANES):
                    b.store(e.scalar(values, b.add(start, I64(lane))), e.at(out, b.load(listed)))
                    b.store(b.add(b.load(listed), b.and_(b.lshr(bits, I64(lane)), I64(1))), listed)
    return b.load(listed)


@intrinsic(types.float32)
def half_value(e: Emitter, bits: Value) -> Value:
    """The float16 with these bits."""
    if e.has_halves:  # As a scalar, so that LLVM can vectorize the loop around it.
        return e.b.fpext(e.b.bitcast(bits, ir.HalfType()), F32)
    return e.b.extract_element(e.as_floats(e.splat(bits, 1)), I32(0))


def _pointer_to(element: Any) -> Callable[..., Any]:
    @intrinsic(types.CPointer(element))
    def pointer(e: Emitter, address: Int) -> Value:
        return e.b.inttoptr(address, e.context.get_value_type(element).as_pointer())

    return pointer


floats_at = _pointer_to(types.float32)
doubles_at = _pointer_to(types.float64)
halves_at = _pointer_to(types.uint16)
bytes_at = _pointer_to(types.uint8)
