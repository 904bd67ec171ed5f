"""Fixed-size SIMD vectors for kernels: arithmetic, reductions, conversions, loads and stores.

LLVM splits a vector into as many registers as the CPU needs, so one kernel rounds identically on
every CPU. Arithmetic is lanewise, and a scalar right operand is broadcast. `>=` returns an integer
bitmask with one bit per lane. No memory access is bounds-checked.

The parameters of an `@intrinsic` function are the Numba types of its arguments.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Lanes = Any  # for annotations only: SIMD vectors exist only in compiled code
Values = Sequence[Value]
TypedIntrinsic = tuple[Signature, Callable[..., Value]]  # a signature and its code generator

LANES = 16

_BYTE_ALIGNMENT = cgutils.int32_t(1)
_CACHE_LINE_BYTES = 64


class LanesType(types.Type):
    """The Numba type of a vector of `count` elements of type `dtype`."""

    def __init__(self, dtype: types.Type, count: int) -> None:
        self.dtype = dtype
        self.count = count
        super().__init__(f"{dtype}x{count}")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes_type: LanesType) -> None:
        element_type = manager.lookup(lanes_type.dtype).get_value_type()
        super().__init__(manager, lanes_type, ir.VectorType(element_type, lanes_type.count))


# LLVM IR helpers.


def emit_llvm_call(builder: IRBuilder, name: str, return_type: ir.Type, *args: Value) -> Value:
    """Emit a call to the LLVM intrinsic whose full name is `name`."""
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, args)


def emit_shuffle(builder: IRBuilder, first: Value, second: Value, indices: Iterable[int]) -> Value:
    """Emit the lanes at `indices` in the concatenation of `first` and `second`."""
    index_list = list(indices)
    index_vector = ir.VectorType(ir.IntType(32), len(index_list))(index_list)
    return builder.shuffle_vector(first, second, index_vector)


def emit_broadcast(builder: IRBuilder, scalar: Value, lane_count: int) -> Value:
    """Emit a vector with `scalar` in each of `lane_count` lanes."""
    zero_vector = ir.VectorType(scalar.type, 1)(None)
    single_lane = builder.insert_element(zero_vector, scalar, cgutils.int32_t(0))
    return emit_shuffle(builder, single_lane, single_lane, [0] * lane_count)


def get_llvm_suffix(vector_type: ir.VectorType) -> str:
    """Return the suffix that names `vector_type` in an overloaded intrinsic, such as `v16f32`."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def _emit_operands(
    context: BaseContext, builder: IRBuilder, sig: Signature, args: Values
) -> list[Value]:
    """Return `args` as vectors. A scalar is cast to the dtype of `args[0]` and broadcast."""
    lanes_type = sig.args[0]
    operands = []
    for operand, operand_type in zip(args, sig.args, strict=True):
        if not isinstance(operand_type, LanesType):
            scalar = context.cast(builder, operand, operand_type, lanes_type.dtype)
            operand = emit_broadcast(builder, scalar, lanes_type.count)
        operands.append(operand)
    return operands


def _emit_bitmask(builder: IRBuilder, flags: Value) -> Value:
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), ir.IntType(64))


# Lanewise operations.


def _register_arithmetic(
    operation: Callable[..., Any], float_instruction: str, integer_instruction: str
) -> None:
    @type_callable(operation)
    def infer_result_type(typing_context: Context) -> Callable[..., types.Type]:
        return lambda left, right: left if isinstance(left, LanesType) else None

    @lower_builtin(operation, LanesType, types.Any)
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        is_float = isinstance(sig.args[0].dtype, types.Float)
        emit_instruction = getattr(builder, float_instruction if is_float else integer_instruction)
        return emit_instruction(*_emit_operands(context, builder, sig, args))


_register_arithmetic(operator.add, "fadd", "add")
_register_arithmetic(operator.sub, "fsub", "sub")
_register_arithmetic(operator.mul, "fmul", "mul")
_register_arithmetic(operator.truediv, "fdiv", "sdiv")


@type_callable(operator.ge)
def _infer_comparison_type(typing_context: Context) -> Callable[..., types.Type]:
    return lambda left, right: types.int64 if isinstance(left, LanesType) else None


@lower_builtin(operator.ge, LanesType, types.Any)
def _emit_comparison(
    context: BaseContext, builder: IRBuilder, sig: Signature, args: Values
) -> Value:
    operands = _emit_operands(context, builder, sig, args)
    return _emit_bitmask(builder, builder.fcmp_ordered(">=", *operands))


@intrinsic
def compute_nonzero_mask(typing_context: Context, lanes: LanesType) -> TypedIntrinsic:
    """Return a bitmask with one bit set for each nonzero integer lane."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        (vector,) = args
        return _emit_bitmask(builder, builder.icmp_unsigned("!=", vector, vector.type(None)))

    return types.int64(lanes), codegen


def _build_lanewise_intrinsic(
    lanes_type: LanesType, *other_types: types.Type, emitter: Callable[..., Value]
) -> TypedIntrinsic:
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return emitter(builder, *_emit_operands(context, builder, sig, args))

    return lanes_type(lanes_type, *other_types), codegen


def _build_llvm_emitter(operation_name: str) -> Callable[..., Value]:
    def emit_call(builder: IRBuilder, *operands: Value) -> Value:
        vector_type = operands[0].type
        name = f"llvm.{operation_name}.{get_llvm_suffix(vector_type)}"
        return emit_llvm_call(builder, name, vector_type, *operands)

    return emit_call


def _build_select_emitter(comparison: str) -> Callable[..., Value]:
    def emit_select(builder: IRBuilder, left: Value, right: Value) -> Value:
        return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)

    return emit_select


@intrinsic
def multiply_add(
    typing_context: Context, a: LanesType, b: types.Type, c: types.Type
) -> TypedIntrinsic:
    """Return `a * b + c`, rounded once on a CPU with FMA and twice on any other."""
    return _build_lanewise_intrinsic(a, b, c, emitter=_build_llvm_emitter("fmuladd"))


@intrinsic
def absolute(typing_context: Context, lanes: LanesType) -> TypedIntrinsic:
    return _build_lanewise_intrinsic(lanes, emitter=_build_llvm_emitter("fabs"))


@intrinsic
def rint(typing_context: Context, lanes: LanesType) -> TypedIntrinsic:
    return _build_lanewise_intrinsic(lanes, emitter=_build_llvm_emitter("rint"))


@intrinsic
def maximum(typing_context: Context, left: LanesType, right: types.Type) -> TypedIntrinsic:
    return _build_lanewise_intrinsic(left, right, emitter=_build_select_emitter(">"))


@intrinsic
def minimum(typing_context: Context, left: LanesType, right: types.Type) -> TypedIntrinsic:
    return _build_lanewise_intrinsic(left, right, emitter=_build_select_emitter("<"))


@intrinsic
def add_where_set(
    typing_context: Context,
    lanes: LanesType,
    addend: types.Type,
    words: LanesType,
    mask: types.Type,
) -> TypedIntrinsic:
    """Return `lanes` with `addend` added to each lane i for which `words[i] & mask != 0`."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        vector, addend_scalar, word_vector, mask_scalar = args
        addends = emit_broadcast(builder, addend_scalar, lanes.count)
        masks = emit_broadcast(builder, mask_scalar, lanes.count)
        is_set = builder.icmp_unsigned("!=", builder.and_(word_vector, masks), masks.type(None))
        return builder.select(is_set, builder.fadd(vector, addends), vector)

    return lanes(lanes, lanes.dtype, words, words.dtype), codegen


@intrinsic
def shift_lanes_down(
    typing_context: Context, lanes: LanesType, next_lanes: LanesType
) -> TypedIntrinsic:
    """Return `lanes[1:]` followed by `next_lanes[0]`."""

    def emit_shift(builder: IRBuilder, low: Value, high: Value) -> Value:
        return emit_shuffle(builder, low, high, range(1, lanes.count + 1))

    return _build_lanewise_intrinsic(lanes, next_lanes, emitter=emit_shift)


# Reductions and constructors.


def _build_reduction(lanes: LanesType, emitter: Callable[..., Value]) -> TypedIntrinsic:
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        (vector,) = args
        while half_count := vector.type.count // 2:
            low = emit_shuffle(builder, vector, vector, range(half_count))
            high = emit_shuffle(builder, vector, vector, range(half_count, 2 * half_count))
            vector = emitter(builder, low, high)
        return builder.extract_element(vector, cgutils.int32_t(0))

    return lanes.dtype(lanes), codegen


@intrinsic
def sum_lanes(typing_context: Context, lanes: LanesType) -> TypedIntrinsic:
    """Return the sum of `lanes` by tree reduction, whose order is the same on every CPU."""
    is_float = isinstance(lanes.dtype, types.Float)
    return _build_reduction(lanes, IRBuilder.fadd if is_float else IRBuilder.add)


@intrinsic
def reduce_max(typing_context: Context, lanes: LanesType) -> TypedIntrinsic:
    return _build_reduction(lanes, _build_select_emitter(">"))


@intrinsic
def get_lane(typing_context: Context, lanes: LanesType, index: types.Type) -> TypedIntrinsic:
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return builder.extract_element(*args)

    return lanes.dtype(lanes, types.intp), codegen


@intrinsic
def get_lane_count(typing_context: Context, lanes: LanesType) -> TypedIntrinsic:
    """Return the lane count as a compile-time constant, which `load_lanes` requires."""
    return types.literal(lanes.count)(lanes), lambda *_: cgutils.intp_t(lanes.count)


@intrinsic
def broadcast_scalar(typing_context: Context, scalar: types.Type) -> TypedIntrinsic:
    """Return a vector with `scalar` in each of `LANES` lanes."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return emit_broadcast(builder, args[0], LANES)

    return LanesType(types.unliteral(scalar), LANES)(scalar), codegen


@intrinsic(prefer_literal=True)
def zeros(typing_context: Context, lane_count: types.IntegerLiteral) -> TypedIntrinsic:
    """Return a vector of float32 zeros. `lane_count` is a compile-time constant."""
    result_type = LanesType(types.float32, lane_count.literal_value)
    return result_type(lane_count), lambda context, *_: context.get_constant_null(result_type)


# Conversions.


def emit_conversion(
    builder: IRBuilder, vector: Value, source_dtype: types.Type, target_dtype: types.Type
) -> Value:
    """Emit a conversion of `vector` to `target_dtype`. An integer target keeps the low bits.

    Numba has no 16-bit float arrays, so a uint16 source means float16 and int16 means bfloat16.
    """

    def make_vector_type(element_type: ir.Type) -> ir.VectorType:
        return ir.VectorType(element_type, vector.type.count)

    if source_dtype == target_dtype:
        return vector
    if source_dtype == types.uint16:
        vector = builder.bitcast(vector, make_vector_type(ir.HalfType()))
        source_dtype = types.float16
    if source_dtype == types.int16:  # a bfloat16 is the upper half of a float32
        words = builder.zext(vector, make_vector_type(ir.IntType(32)))
        words = builder.shl(words, words.type([16] * words.type.count))
        floats = builder.bitcast(words, make_vector_type(ir.FloatType()))
        return emit_conversion(builder, floats, types.float32, target_dtype)
    if isinstance(target_dtype, types.Integer):
        words = builder.fptosi(vector, make_vector_type(ir.IntType(32)))
        return builder.trunc(words, make_vector_type(ir.IntType(target_dtype.bitwidth)))

    if isinstance(source_dtype, types.Integer):
        emit_cast = builder.sitofp if source_dtype.signed else builder.uitofp
    elif source_dtype.bitwidth < target_dtype.bitwidth:
        emit_cast = builder.fpext
    else:
        emit_cast = builder.fptrunc
    float_type = ir.DoubleType() if target_dtype == types.float64 else ir.FloatType()
    return emit_cast(vector, make_vector_type(float_type))


def _build_conversion(lanes: LanesType, dtype: types.Type) -> TypedIntrinsic:
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return emit_conversion(builder, args[0], lanes.dtype, dtype)

    return LanesType(dtype, lanes.count)(lanes), codegen


@intrinsic
def to_float32(typing_context: Context, lanes: LanesType) -> TypedIntrinsic:
    return _build_conversion(lanes, types.float32)


@intrinsic
def to_float64(typing_context: Context, lanes: LanesType) -> TypedIntrinsic:
    return _build_conversion(lanes, types.float64)


@intrinsic
def is_float64(typing_context: Context, array: types.Array) -> TypedIntrinsic:
    return types.boolean(array), lambda *_: cgutils.bool_t(array.dtype == types.float64)


# Scalar intrinsics.


@intrinsic
def find_lowest_bit(typing_context: Context, bits: types.Integer) -> TypedIntrinsic:
    """Return the index of the lowest set bit. `bits` must be nonzero."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return builder.cttz(args[0], cgutils.true_bit)

    return bits(bits), codegen


@intrinsic
def count_bits(typing_context: Context, bits: types.Integer) -> TypedIntrinsic:
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return builder.ctpop(args[0])

    return bits(bits), codegen


@intrinsic
def assume(typing_context: Context, condition: types.Type) -> TypedIntrinsic:
    """Emit `llvm.assume(condition)`. An index known to be non-negative saves three instructions."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        builder.assume(args[0])

    return types.none(types.boolean), codegen


# Memory access.


def _emit_address(
    context: BaseContext, builder: IRBuilder, sig: Signature, args: Values, pointee_type: ir.Type
) -> Value:
    """Emit the address of `args[0][args[1]]`, as a pointer to `pointee_type`."""
    data_pointer = context.make_array(sig.args[0])(context, builder, args[0]).data
    index = context.cast(builder, args[1], sig.args[1], types.intp)
    return builder.bitcast(builder.gep(data_pointer, [index]), pointee_type.as_pointer())


@intrinsic(prefer_literal=True)
def load_lanes(
    typing_context: Context, array: types.Array, start: types.Type, lane_count: types.IntegerLiteral
) -> TypedIntrinsic:
    """Load `array[start : start + lane_count]`. `lane_count` is a compile-time constant."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        vector_type = context.get_value_type(sig.return_type)
        return builder.load(_emit_address(context, builder, sig, args, vector_type), align=1)

    return LanesType(array.dtype, lane_count.literal_value)(array, start, lane_count), codegen


@intrinsic
def store_lanes(
    typing_context: Context, array: types.Array, start: types.Type, lanes: LanesType
) -> TypedIntrinsic:
    """Store `lanes` at `array[start:]`, converted to the dtype of `array`."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        vector = emit_conversion(builder, args[2], lanes.dtype, array.dtype)
        builder.store(vector, _emit_address(context, builder, sig, args, vector.type), align=1)

    return types.none(array, start, lanes), codegen


def _emit_tail_mask(builder: IRBuilder, start: Value, stop: Value) -> Value:
    """Emit a mask that is true in each lane i for which `start + i < stop`."""
    remaining = builder.sub(stop, start)
    is_partial = builder.icmp_signed("<", remaining, remaining.type(LANES))
    clamped = builder.select(is_partial, remaining, remaining.type(LANES))
    active_count = builder.trunc(clamped, cgutils.int32_t)
    lane_indices = ir.VectorType(active_count.type, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", lane_indices, emit_broadcast(builder, active_count, LANES))


@intrinsic
def load_masked(
    typing_context: Context, array: types.Array, start: types.Type, stop: types.Type
) -> TypedIntrinsic:
    """Load `LANES` values from `array[start:stop]`, zero-padded. Nothing from `stop` on is read."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        vector_type = context.get_value_type(sig.return_type)
        address = _emit_address(context, builder, sig, args, vector_type)
        mask = _emit_tail_mask(builder, args[1], args[2])
        name = f"llvm.masked.load.{get_llvm_suffix(vector_type)}.p0"
        padding = vector_type(None)
        return emit_llvm_call(builder, name, vector_type, address, _BYTE_ALIGNMENT, mask, padding)

    return LanesType(array.dtype, LANES)(array, types.intp, types.intp), codegen


@intrinsic
def store_masked(
    typing_context: Context,
    array: types.Array,
    start: types.Type,
    stop: types.Type,
    lanes: LanesType,
) -> TypedIntrinsic:
    """Store `lanes` at `array[start:stop]`. Nothing from `stop` on is written."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        vector = emit_conversion(builder, args[3], lanes.dtype, array.dtype)
        address = _emit_address(context, builder, sig, args, vector.type)
        mask = _emit_tail_mask(builder, args[1], args[2])
        name = f"llvm.masked.store.{get_llvm_suffix(vector.type)}.p0"
        emit_llvm_call(builder, name, ir.VoidType(), vector, address, _BYTE_ALIGNMENT, mask)

    return types.none(array, types.intp, types.intp, lanes), codegen


@intrinsic(prefer_literal=True)
def allocate_stack_array(
    typing_context: Context, size: types.IntegerLiteral, dtype: types.Type
) -> TypedIntrinsic:
    """Return an uninitialized, cache-line-aligned array that is valid until the caller returns.

    `size` is a compile-time constant.
    """
    array_type = types.Array(dtype.dtype, 1, "C")

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        element_type = context.get_data_type(array_type.dtype)
        itemsize = context.get_abi_sizeof(element_type)
        data_pointer = cgutils.alloca_once(builder, element_type, size=size.literal_value)
        data_pointer.align = _CACHE_LINE_BYTES
        array = context.make_array(array_type)(context, builder)
        context.populate_array(
            array,
            data=data_pointer,
            shape=[cgutils.intp_t(size.literal_value)],
            strides=[cgutils.intp_t(itemsize)],
            itemsize=itemsize,
            meminfo=None,
        )
        return array._getvalue()

    return array_type(size, dtype), codegen


def emit_prefetch(builder: IRBuilder, address: Value) -> None:
    """Emit a prefetch of the cache line at `address`. An invalid address does not fault."""
    read_access, l2_locality, data_cache = map(cgutils.int32_t, (0, 2, 1))
    pointer = builder.bitcast(address, cgutils.voidptr_t)
    emit_llvm_call(
        builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read_access, l2_locality, data_cache
    )


@intrinsic
def prefetch_element(
    typing_context: Context, array: types.Array, index: types.Type
) -> TypedIntrinsic:
    """Prefetch the cache line that contains `array.flat[index]`."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        emit_prefetch(builder, _emit_address(context, builder, sig, args, ir.IntType(8)))

    return types.none(array, index), codegen
