"""Products with frozen weights on Intel's matrix unit (AMX), which multiplies only bytes.

A 16-bit integer is 256 × its signed high byte + its unsigned low byte, so a product takes four
byte products. They are still quicker than one on the vector unit. The unit has eight registers,
each of 16 vectors, which Intel calls tiles too.
"""

from llvmlite import ir

from node.worker.compute.exact.cpu.arithmetic import transpose
from node.worker.compute.exact.cpu.language import (
    FLOAT,
    INT8,
    INT32,
    INT64,
    LANES,
    FloatVectors,
    PairVectors,
    Pointer,
    Routine,
    Value,
    Variable,
    constant,
    intrinsic,
    loop,
    minimum,
    select,
    shuffle,
    when,
)
from protocol.exact.arithmetic import FEATURE_BLOCK

DEPTH = 64  # Features in one register. A block is one or two of these.
OUTPUTS = 4 * LANES  # In one call.
_VECTOR_BYTES = 64
# Bytes of 16 tokens or outputs are kept as four registers' worth: for each half of the block, the
# high bytes and then the low ones.
_HALF = 2 * LANES
_BYTES = FEATURE_BLOCK // DEPTH * _HALF
_SUMS = 3 * LANES  # Of high × high, high × low, and low × low.
_PREFETCHES = 8


def _instruction(name: str, *operands: int | Pointer) -> None:
    """Emit an AMX instruction. A number names a register, and memory is 16 vectors in a row."""
    arguments: list[Value | Pointer] = []
    for each in operands:
        if isinstance(each, int):
            arguments.append(constant(each, INT8, 0))
        else:
            arguments += [each, constant(_VECTOR_BYTES, INT64, 0)]
    intrinsic(f"llvm.x86.{name}", ir.VoidType(), *arguments)


def configure() -> None:
    """Give all eight registers their full size. Each thread must, before it uses them."""
    settings = PairVectors.on_stack(1)
    row_bytes, rows = [_VECTOR_BYTES, 0] * 8, [LANES] * 8
    settings.store(constant([1, *[0] * 15, *row_bytes, *[0] * 16, *rows, *[0] * 8], INT8, 64))
    intrinsic("llvm.x86.ldtilecfg", ir.VoidType(), settings)


def release() -> None:
    _instruction("tilerelease")


def _split_bytes(first: Value, second: Value) -> tuple[Value, Value]:
    """From two pairs in each lane, give their high bytes and their low bytes, as 0, 2, 1, 3."""
    even, odd = 0x00FF00FF, ~0x00FF00FF
    return ((first >> 8) & even) | (second & odd), (first & even) | ((second << 8) & odd)


def _split_tile(pairs: PairVectors, halves: Value, result: PairVectors) -> None:
    for half in loop(halves):
        for at in range(LANES):
            source = pairs + half * _HALF + 2 * at
            high, low = _split_bytes(source[0], source[1])
            result[half * _HALF + at], result[half * _HALF + LANES + at] = high, low


@Routine
def _forward_bytes(block: PairVectors, stride: Value, halves: Value, result: PairVectors) -> None:
    """Lay out weights with a vector for each output."""
    by_feature = PairVectors.on_stack(_BYTES)
    for tile in loop(OUTPUTS // LANES):
        _split_tile(block + tile * stride, halves, by_feature)
        for at in loop(halves * _HALF, step=LANES):
            transpose(by_feature + at, result + tile * _BYTES + at)


@Routine
def _backward_bytes(block: PairVectors, stride: Value, halves: Value, result: PairVectors) -> None:
    """Do the same for the transposed weights, whose outputs are the stored pairs."""
    lanes = [quad + at for quad in range(0, LANES, 4) for at in (0, 2, 1, 3)]
    # Four runs of 16 bytes: the high and the low bytes of one output, and then of the next.
    runs = [4 * lane + byte for byte in (1, 0, 3, 2) for lane in lanes]
    alternate = [[*range(at, 32, 8)] for at in (0, 4)]
    orders = [[first + at for first in firsts for at in range(4)] for firsts in alternate]
    for half in loop(halves):
        for pair in loop(OUTPUTS // 2):
            stored = [block[(4 * half + at) * stride + pair].view(INT8, 64) for at in range(4)]
            found = [shuffle(each, each, runs).view(INT32, LANES) for each in stored]
            for _ in range(2):  # Transpose the four vectors' runs.
                found = [shuffle(found[at], found[at + 1], x) for x in orders for at in (0, 2)]
            first = result + pair // 8 * _BYTES + half * _HALF + pair % 8 * 2
            first[0], first[LANES], first[1], first[LANES + 1] = found


@Routine
def multiply_frozen(
    result: FloatVectors,
    result_stride: Value,
    is_first: Value,
    tiles: Value,
    left: PairVectors,
    left_stride: Value,
    left_scales: FloatVectors,
    left_scales_stride: Value,
    halves: Value,
    block: PairVectors,
    ahead: PairVectors,
    stride: Value,
    is_backward: Value,
) -> None:
    """Do what `multiply_block` does, for `OUTPUTS` outputs of a block of frozen weights."""
    weights = PairVectors.on_stack(OUTPUTS // LANES * _BYTES)
    with when(is_backward < 1):
        _forward_bytes(block, stride, halves, weights)
    with when(is_backward > 0):
        _backward_bytes(block, stride, halves, weights)
    zeros = FloatVectors.on_stack(LANES)
    for at in range(LANES):
        zeros[at] = constant(0)
    ours = result, result_stride, is_first, tiles, left, left_stride
    theirs = weights, ahead, stride, select(is_backward > 0, 32, 64), zeros
    for count in (1, 2):
        with when(halves.equals(count)):
            _multiply(*ours, left_scales, left_scales_stride, *theirs, whole=count == 2)


@Routine
def _multiply(
    result: FloatVectors,
    result_stride: Value,
    is_first: Value,
    tiles: Value,
    left: PairVectors,
    left_stride: Value,
    left_scales: FloatVectors,
    left_scales_stride: Value,
    weights: PairVectors,
    ahead: PairVectors,
    ahead_stride: Value,
    ahead_run: Value,
    zeros: FloatVectors,
    *,
    whole: bool,
) -> None:
    """Multiply a tile by 16 outputs at a time, while the vector unit finishes the last 16.

    Registers 0 and 1 hold sums, 2 and 3 weights, 4 and 5 a tile's high bytes, and 6 and 7 its low.
    """
    halves = range(2 if whole else 1)
    tile_bytes, sums = PairVectors.on_stack(2 * _BYTES), PairVectors.on_stack(2 * _SUMS)
    groups = OUTPUTS // LANES

    def split(tile: Value) -> None:
        count = constant(len(halves), INT64, 0)
        _split_tile(left + tile * left_stride, count, tile_bytes + tile % 2 * _BYTES)

    def finish(unit: Value, rows: range) -> None:
        tile, found = unit // groups, sums + unit % 2 * _SUMS
        place = result + tile * result_stride + unit % groups * LANES
        start, scale = place.unless(is_first > 0, zeros), left_scales[tile * left_scales_stride]
        for row in rows:
            exact = (((found[row] << 8) + found[LANES + row]) << 8) + found[2 * LANES + row]
            place[row] = start[row] + exact.cast("sitofp", FLOAT) * scale

    def multiply(name: str, total: int, first_left: int) -> None:
        for half in halves:
            _instruction(name, total, 2 + half, first_left + half)

    def load(first: int, source: PairVectors) -> None:
        for half in halves:
            _instruction("tileloadd64", first + half, source + half * _HALF)

    def store(total: int, place: PairVectors) -> None:
        _instruction("tilestored64", total, place)
        _instruction("tilezero", total)

    def finish_quarter(unit: Value, quarter: int) -> None:
        with when(unit > 0):
            finish(unit - 1, range(4 * quarter, 4 * quarter + 4))

    _instruction("tilezero", 0)
    _instruction("tilezero", 1)
    split(constant(0, INT64, 0))
    prefetched = Variable(constant(0, INT64, 0))
    for unit in loop(tiles * groups):
        tile, group, found = unit // groups, unit % groups, sums + unit % 2 * _SUMS
        with when(group.equals(0)):
            load(4, tile_bytes + tile % 2 * _BYTES)
            load(6, tile_bytes + tile % 2 * _BYTES + LANES)
        load(2, weights + group * _BYTES)
        multiply("tdpbssd", 0, 4)
        finish_quarter(unit, 0)
        multiply("tdpbsud", 1, 6)
        store(0, found)
        finish_quarter(unit, 1)
        load(2, weights + group * _BYTES + LANES)
        multiply("tdpbusd", 1, 4)
        finish_quarter(unit, 2)
        multiply("tdpbuud", 0, 6)
        store(1, found + LANES)
        finish_quarter(unit, 3)
        store(0, found + 2 * LANES)
        with when(group.equals(1)):
            split(minimum(tile + 1, tiles - 1))
        with when(prefetched.value < OUTPUTS * _BYTES // LANES):
            line = prefetched.value
            for at in range(_PREFETCHES):
                (ahead + line // ahead_run * ahead_stride + line % ahead_run + at).prefetch()
            prefetched.value += _PREFETCHES
    finish(tiles * groups - 1, range(LANES))
