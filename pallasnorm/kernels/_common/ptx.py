"""Single-thread PTX instructions, as MLIR, for use inside `plgpu.inline_mgpu`."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.experimental.mosaic.gpu as mgpu
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, builtin, vector
from jax.typing import DTypeLike

from pallasnorm import _compat
from pallasnorm.kernels._common.tile import ACCESS_BYTES, Coords, Tile

type Value = Any

REF = plgpu.RefType()


class Access(NamedTuple):
    """The vector at `offset` bytes after `pointer`, predicated on `inside` if that is given."""

    pointer: Value
    offset: int
    inside: Value | None

    @classmethod
    def of(cls, pointer: Value, offset: int, inside: Value | None) -> "Access":
        """An instruction's immediate offset has 32 bits, so a large one is added to the pointer."""
        if offset < 2**30:
            return cls(pointer, offset, inside)
        return cls(_compat.getelementptr(pointer, [constant(offset, 64)], integer(8)), 0, inside)


def integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def constant(value: int, bits: int = 32) -> Value:
    return mgpu.c(value, integer(bits))


def scalar(array: Any) -> Value:
    """This thread's value of a scalar or of a per-thread array."""
    register = array.registers.item()
    if isinstance(register.type, ir.VectorType):
        return vector.extract(register, [], [0])
    return register


def tile_type(tile: Tile, dtype: DTypeLike) -> Any:
    return plgpu.ShapeDtypeStruct(tile.shape, np.dtype(dtype), tile.layout)


def from_registers(
    registers: Sequence[Value], layout: Any, shape: tuple[int, ...], dtype: DTypeLike = np.int32
) -> Any:
    """Builds an array from this thread's `registers`. `dtype` says if integers are signed."""
    held = np.empty(len(registers), object)
    held[:] = registers
    layout = layout.to_mgpu()
    is_integer = isinstance(registers[0].type.element_type, ir.IntegerType)
    held = held.reshape(layout.registers_shape(shape))
    return _compat.fragmented_array(
        held, layout, is_signed=np.dtype(dtype).kind != "u" if is_integer else None
    )


def in_range(value: Value, limit: int) -> Value:
    """Whether `0 <= value < limit`."""
    return arith.cmpi(arith.CmpIPredicate.ult, value, constant(max(limit, 0)))


def less_than(value: Value, limit: int) -> Value:
    return arith.cmpi(arith.CmpIPredicate.slt, value, constant(limit))


def emit(code: str, *operands: Value, results: Sequence[Any] = (), **options: Any) -> Any:
    """Emits volatile inline PTX. `$i` numbers the results first, then the operands."""
    if results:
        options["result_types"] = results
    return _compat.inline_ptx(code, *operands, has_side_effects=True, **options)


def statement(code: str, **options: Any) -> None:
    """Emits PTX that has no operands, directly from a kernel body."""

    @plgpu.inline_mgpu()
    def run(_: Any) -> None:
        emit(code, **options)

    run()


def with_whole_bytes(ref: Value) -> Value:
    """Views a boolean ref as int8. XLA stores a byte per boolean, but Mosaic GPU assumes a bit."""
    own = ref.type
    if own.element_type != integer(1):
        return ref
    of_bytes = ir.MemRefType.get(own.shape, integer(8), own.layout, own.memory_space)
    return builtin.unrealized_conversion_cast([of_bytes], [ref])


def address(ref: Value, *index: Value) -> Value:
    """A pointer to `ref[index]`. It uses 64 bits, since arrays may exceed 2**31 elements."""
    strides, _ = ref.type.get_strides_and_offset()
    offset = constant(0, 64)
    for position, stride in zip(index, strides, strict=False):
        step = constant(stride * mgpu.bytewidth(ref.type.element_type), 64)
        offset = arith.addi(offset, arith.muli(arith.extsi(integer(64), position), step))
    return _compat.getelementptr(_compat.memref_ptr(ref), [offset], integer(8))


def masks(coords: Coords, shape: Sequence[int], row: Any, column: Any) -> Iterator[Any]:
    """The bounds predicate of each of a thread's vectors, or `None` if it is statically true."""
    height, width = shape
    in_rows = functools.cache(functools.partial(in_range, row))
    for i in range(coords.tile.vectors):
        down, across = (i * step for step in coords.steps)
        tests = [] if down + coords.row_limit <= height else [in_rows(height - down)]
        if across + coords.column_limit > width:
            tests.append(less_than(column, width - across))
        yield functools.reduce(arith.andi, tests) if tests else None


def accesses(coords: Coords, ref: Any, rows: Any, columns: Any) -> Iterator[Access]:
    """The address and the mask of each of a thread's vectors."""
    row, column = scalar(rows), scalar(columns)
    ref = with_whole_bytes(ref)
    pointer = address(ref, row, column)
    (down, across), (row_stride, _) = coords.steps, ref.type.get_strides_and_offset()[0]
    stride = (down * row_stride + across) * mgpu.bytewidth(ref.type.element_type)
    for i, inside in enumerate(masks(coords, ref.type.shape, row, column)):
        yield Access.of(pointer, i * stride, inside)


def misalignment(pointer: Value) -> Value:
    """The pointer's byte offset from the previous 16-byte boundary."""
    low = _compat.inline_ptx("cvt.u32.u64 $0, $1;", pointer, result_types=integer(32))
    return arith.andi(low, constant(ACCESS_BYTES - 1))


def is_shared(ref: Value) -> bool:
    return bool(_compat.is_smem_ref(ref))


class _Words:
    """How a vector splits into registers, and into load or store instructions."""

    def __init__(self, vector_type: Any) -> None:
        size = mgpu.bitwidth(vector_type) // 8
        word_bytes = min(size, 4)
        self.count = size // word_bytes
        self.word = integer(8 * word_bytes)
        self.register = integer(8 * max(word_bytes, 2))  # PTX has no 8-bit registers.
        self.vector_type = ir.VectorType.get((self.count,), self.word)
        self.per_access = min(size, ACCESS_BYTES) // word_bytes
        self.offsets = range(0, size, ACCESS_BYTES)
        self.suffix = f"{f'.v{self.per_access}' * (self.per_access > 1)}.b{8 * word_bytes}"

    def operands(self, first: int) -> str:
        return "{" + ", ".join(f"${first + i}" for i in range(self.per_access)) + "}"


def load(opcode: str, access: Access, vector_type: Any) -> Value:
    """Loads a vector. A masked load gives zeros."""
    words, (pointer, offset, predicate) = _Words(vector_type), access
    n = words.per_access
    guard, operands = "", [pointer]
    if predicate is not None:
        guard = "".join(f"mov.b{words.register.width} ${i}, 0; " for i in range(n)) + f"@${n + 1} "
        operands.append(predicate)
    loaded: list[Value] = []
    for part in words.offsets:
        code = f"{opcode}{words.suffix} {words.operands(0)}, [${n}+{offset + part}];"
        loaded += emit(guard + code, *operands, results=[words.register] * n)
    if words.register != words.word:
        loaded = [arith.trunci(words.word, register) for register in loaded]
    return vector.bitcast(vector_type, vector.from_elements(words.vector_type, loaded))


def store(opcode: str, access: Access, value: Value) -> None:
    words, (pointer, offset, predicate) = _Words(value.type), access
    packed = vector.bitcast(words.vector_type, value)
    registers = [vector.extract(packed, [], [i]) for i in range(words.count)]
    if words.register != words.word:
        registers = [arith.extui(words.register, register) for register in registers]
    for i, part in enumerate(words.offsets):
        emit(
            f"{opcode}{words.suffix} [$0+{offset + part}], {words.operands(1)};",
            pointer,
            *registers[i * words.per_access : (i + 1) * words.per_access],
            predicate=predicate,
        )


def copy_async(source: Access, target: Access, size: int) -> None:
    """Starts a `cp.async` from global to shared memory. A masked source is zero-filled."""
    # No L2 hint: ptxas 13 can turn one into an illegal instruction.
    cache = "cg" if size == ACCESS_BYTES else "ca"  # Only 16-byte copies may bypass L1.
    code = f"cp.async.{cache}.shared.global [$0+{target.offset}], [$1+{source.offset}], {size}"
    operands = [target.pointer, source.pointer]
    if source.inside is not None:
        code += ", $2"
        operands.append(arith.xori(source.inside, constant(1, 1)))
    emit(f"{code};", *operands, predicate=target.inside)


def widen_bfloat16(value: Value) -> Value:
    """Converts bf16 to float32 in one instruction per element. The compiler's cast takes 1.5."""
    words = _Words(value.type)
    packed = vector.bitcast(words.vector_type, value)
    halves = []
    for i in range(words.count):
        word = vector.extract(packed, [], [i])
        halves += [arith.shli(word, constant(16)), arith.andi(word, constant(-(1 << 16)))]
    bits = vector.from_elements(ir.VectorType.get((len(halves),), words.word), halves)
    return vector.bitcast(ir.VectorType.get((len(halves),), ir.F32Type.get()), bits)


def elementwise(code: str, *values: Value) -> Value:
    def element(i: int) -> Value:
        operands = (vector.extract(value, [], [i]) for value in values)
        return _compat.inline_ptx(code, *operands, result_types=ir.F32Type.get())

    vector_type = values[0].type
    return vector.from_elements(vector_type, [element(i) for i in range(vector_type.shape[0])])


def _literal(number: float) -> str:
    return f"0f{np.float32(number).view(np.uint32):08X}"


def trigonometric(function: str) -> str:
    """PTX for `cos` or `sin`. It uses the hardware approximation, which is accurate only near 0.

    So the argument is first reduced modulo 2π, exactly: 1/2π is split into two float32 numbers, and
    FMAs keep the full products.
    """
    rounded = float(np.float32(1 / math.tau))
    high, low, tau = map(_literal, (rounded, 1 / math.tau - rounded, math.tau))
    return f"""{{ .reg .f32 t;
        mul.rn.f32 t, $1, {high}; cvt.rni.f32.f32 t, t; neg.f32 t, t;
        fma.rn.f32 t, $1, {high}, t; fma.rn.f32 t, $1, {low}, t; mul.rn.f32 t, t, {tau};
        {function}.approx.ftz.f32 $0, t; }}"""


def division(divisor: int) -> str:
    """PTX that multiplies by the reciprocal, then corrects the quotient by its exact remainder.

    An infinity's remainder is NaN. `min` makes that finite, so that the quotient stays infinite.
    """
    reciprocal = _literal(1 / divisor)
    return f"""{{ .reg .f32 q, r;
        mul.rn.f32 q, $1, {reciprocal}; fma.rn.f32 r, q, {_literal(-divisor)}, $1;
        min.f32 r, r, {_literal(2.0**126)}; fma.rn.f32 $0, r, {reciprocal}, q; }}"""


def expect_bytes(mbarrier: Value, count: int) -> None:
    """Makes the current phase of this block's mbarrier complete once `count` bytes have arrived."""
    code = f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {count};"
    emit(code, mbarrier, predicate=in_range(mgpu.thread_idx(), 1))


def push(value: Value, peer: Value, target: Value, mbarrier: Value, predicate: Value) -> None:
    """Stores a float32 at `target` in block `peer`, and counts it on that block's mbarrier."""
    code = """{ .reg .b32 remote, counter;
        @$4 mapa.shared::cluster.u32 remote, $0, $2;
        @$4 mapa.shared::cluster.u32 counter, $1, $2;
        @$4 st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [remote], $3, [counter]; }"""
    emit(code, target, mbarrier, peer, value, predicate)


def wait_for_bytes(mbarrier: Value, phase: Value) -> None:
    code = """{ .reg .pred done;
        wait: mbarrier.try_wait.parity.shared.b64 done, [$0], $1;
        @!done bra wait; }"""
    emit(code, mbarrier, phase, convergent=True)
