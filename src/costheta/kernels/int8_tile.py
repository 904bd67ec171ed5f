"""The int8 matrix multiplication microkernel, parametrized by the CPU's dot product instruction.

Codes are packed four to a 32-bit word, and the words of a row are split into stages of equal size.
The corpus is stored stage-major, so a scan of the early stages reads memory sequentially. A stage
is split into panels of 16 rows. One step of a panel is one word of each row: a cache line.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import binding, ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from costheta.kernels.jit import CPU_FEATURES
from costheta.kernels.simd import (
    LANES,
    TypedIntrinsic,
    Values,
    emit_broadcast,
    emit_llvm_call,
    emit_prefetch,
)

PANEL_ROWS = LANES
CODES_PER_WORD = 4

_PREFETCH_DISTANCE = 4  # in panels
_QUERY_WORDS, _PANELS, _SUMS = range(3)  # indices into the `arrays` of `multiply_tile`


def _emit_byte_view(builder: IRBuilder, words: Value) -> Value:
    return builder.bitcast(words, ir.VectorType(ir.IntType(8), words.type.count * CODES_PER_WORD))


def _emit_vpdpbusd(builder: IRBuilder, sums: Value, rows: Value, query: Value) -> Value:
    return emit_llvm_call(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, rows, query)


def _emit_vpmaddubsw(builder: IRBuilder, sums: Value, rows: Value, query: Value) -> Value:
    int16_vector = ir.VectorType(ir.IntType(16), 16)
    operands = _emit_byte_view(builder, rows), _emit_byte_view(builder, query)
    pair_sums = emit_llvm_call(builder, "llvm.x86.avx2.pmadd.ub.sw", int16_vector, *operands)
    ones = int16_vector([1] * 16)
    word_sums = emit_llvm_call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pair_sums, ones)
    return builder.add(sums, word_sums)


def _emit_sdot(builder: IRBuilder, sums: Value, rows: Value, query: Value) -> Value:
    # Inline assembly, because LLVM's intrinsic aborts on a CPU model that LLVM does not recognize.
    binding.initialize_native_asmparser()
    assembly = ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.16b"
    function_type = ir.FunctionType(sums.type, [sums.type] * 3)
    return builder.asm(function_type, assembly, "=w,0,w,w", [sums, rows, query], side_effect=False)


class Instruction(NamedTuple):
    """An instruction that adds four byte products to each 32-bit accumulator."""

    name: str
    required_features: frozenset[str]
    emit_dot: Callable[[IRBuilder, Value, Value, Value], Value]
    register_words: int
    max_code: int  # codes are in [-max_code, max_code]
    row_offset: int  # added to the corpus codes if the instruction reads them as unsigned
    tile_queries: int  # chosen so that a tile's accumulators and operands fill the registers
    tile_panels: int
    speedup: float  # relative to float32 BLAS on the same CPU


_INSTRUCTIONS = (
    Instruction(
        name="AVX-512 VNNI",
        required_features=frozenset({"avx512vnni"}),
        emit_dot=_emit_vpdpbusd,
        register_words=16,
        max_code=127,
        row_offset=128,
        tile_queries=6,
        tile_panels=4,
        speedup=4.0,
    ),
    Instruction(
        name="AVX2",
        required_features=frozenset({"avx2"}),
        emit_dot=_emit_vpmaddubsw,
        register_words=8,
        max_code=63,  # vpmaddubsw saturates at 16 bits, which 7-bit codes cannot reach
        row_offset=64,
        tile_queries=5,
        tile_panels=1,
        speedup=2.0,
    ),
    Instruction(
        name="Arm dot product",
        required_features=frozenset({"dotprod"}),
        emit_dot=_emit_sdot,
        register_words=4,
        max_code=127,
        row_offset=0,
        tile_queries=5,
        tile_panels=1,
        speedup=4.0,
    ),
)
_SUPPORTED_INSTRUCTIONS = [
    instruction for instruction in _INSTRUCTIONS if instruction.required_features <= CPU_FEATURES
]

IS_AVAILABLE = bool(_SUPPORTED_INSTRUCTIONS)
INSTRUCTION = (_SUPPORTED_INSTRUCTIONS or _INSTRUCTIONS)[0]


@intrinsic(prefer_literal=True)
def multiply_tile(
    typing_context: Context,
    arrays: types.BaseTuple,
    starts: types.BaseTuple,
    stage_range: types.BaseTuple,
    query_count: types.IntegerLiteral,
    panel_count: types.IntegerLiteral,
    accumulate: types.BooleanLiteral,
) -> TypedIntrinsic:
    """Multiply `query_count` queries by the rows of `panel_count` panels, over `stage_range`.

    `arrays` contains the query words (query, stage, step), the panels (stage, panel, step * row)
    and the flat sums. `starts` contains the first query, panel and sum. The sums are query-major,
    and are overwritten unless `accumulate` is true. The last three arguments are compile-time
    constants, so that the accumulators stay in registers.
    """
    register_words = INSTRUCTION.register_words
    register_type = ir.VectorType(ir.IntType(32), register_words)
    tile_rows = panel_count.literal_value * PANEL_ROWS
    columns = range(0, tile_rows, register_words)
    cells = [(query, column) for query in range(query_count.literal_value) for column in columns]

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        array_values = cgutils.unpack_tuple(builder, args[0])
        array_structs = [
            context.make_array(array_type)(context, builder, array_value)
            for array_type, array_value in zip(arrays, array_values, strict=True)
        ]
        first_query, first_panel, first_sum = cgutils.unpack_tuple(builder, args[1])
        first_stage, stop_stage = cgutils.unpack_tuple(builder, args[2])

        def add_constant(index: Value, constant: int) -> Value:
            return builder.add(index, cgutils.intp_t(constant))

        def emit_address(array_index: int, pointee_type: ir.Type, *indices: Value) -> Value:
            array_type, array_struct = arrays[array_index], array_structs[array_index]
            pointer = cgutils.get_item_pointer(context, builder, array_type, array_struct, indices)
            return builder.bitcast(pointer, pointee_type.as_pointer())

        def emit_sum_address(query: int, column: int) -> Value:
            index = add_constant(first_sum, query * tile_rows + column)
            return emit_address(_SUMS, register_type, index)

        def emit_panel_address(stage: Value, panel: int, word: Value) -> Value:
            panel_index = add_constant(first_panel, panel)
            return emit_address(_PANELS, register_type, stage, panel_index, word)

        def load_rows(stage: Value, step: Value, column: int) -> Value:
            panel, row = divmod(column, PANEL_ROWS)
            word = add_constant(builder.mul(step, cgutils.intp_t(PANEL_ROWS)), row)
            if not (accumulate.literal_value or row):
                # Reads that interleave several panels defeat the hardware prefetcher.
                emit_prefetch(builder, emit_panel_address(stage, panel + _PREFETCH_DISTANCE, word))
            return builder.load(emit_panel_address(stage, panel, word), align=4)

        def load_query(stage: Value, step: Value, query: int) -> Value:
            query_index = add_constant(first_query, query)
            address = emit_address(_QUERY_WORDS, register_type.element, query_index, stage, step)
            return emit_broadcast(builder, builder.load(address), register_words)

        accumulators = {}
        for cell in cells:
            if accumulate.literal_value:
                initial_sums = builder.load(emit_sum_address(*cell), align=4)
            else:
                initial_sums = register_type(None)
            accumulators[cell] = cgutils.alloca_once_value(builder, initial_sums)
        query_shape = array_structs[_QUERY_WORDS].shape
        with (
            cgutils.for_range(builder, stop_stage, start=first_stage) as stage,
            cgutils.for_range(builder, builder.extract_value(query_shape, 2)) as step,
        ):
            rows = {column: load_rows(stage.index, step.index, column) for column in columns}
            for (query, column), accumulator in accumulators.items():
                operands = rows[column], load_query(stage.index, step.index, query)
                sums = INSTRUCTION.emit_dot(builder, builder.load(accumulator), *operands)
                builder.store(sums, accumulator)
        for cell, accumulator in accumulators.items():
            builder.store(builder.load(accumulator), emit_sum_address(*cell), align=4)

    starts_type, range_type = types.UniTuple(types.intp, 3), types.UniTuple(types.intp, 2)
    signature = types.none(arrays, starts_type, range_type, query_count, panel_count, accumulate)
    return signature, codegen
