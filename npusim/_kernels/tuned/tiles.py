"""The machine code that copies one box, a tile at a time."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from npusim._kernels.casts import Array, Cast
from npusim._kernels.tuned.blocking import CACHE_LINE, Blocking, Tile, Walk
from npusim._kernels.tuned.conversions import Converter, lane_type
from npusim._kernels.tuned.machine import compile_function, words
from npusim._kernels.tuned.vectors import WORD, Value, VectorBuilder
from npusim._layout.dtypes import dtype

# numba's cache notices changes to one file only, and this code is made from the whole package.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
_variants: dict[int, tuple[Cast, Tile]] = {}

# The argument of `copy_box` is an array of int64: these, and then each sweep's two offsets.
_DST_STEP, _SRC_STEP, _STREAMS, _SIZE, _DST_STRIDE, _SRC_STRIDE, _ADVANCE, _SWEEPS, _OFFSETS = range(9)


def box_argument(blocking: Blocking, walk: Walk) -> Array:
    header = [*blocking.steps, blocking.streams, *walk.along, walk.advance, len(walk.sweeps)]
    return np.concatenate([header, walk.sweeps.ravel()])


def compile_box_copy(cast: Cast, tile: Tile) -> Any:
    """The C function `copy_box(dst, src, argument) -> undefined`."""
    variant = int(hashlib.sha256(_SOURCES + repr((cast, tile)).encode()).hexdigest()[:15], 16)
    _variants[variant] = cast, tile

    def copy_box(dst: int, src: int, argument: int) -> int:
        box = words(argument)
        steps = box[_DST_STEP], box[_SRC_STEP]
        dst_stride, src_stride, streams = box[_DST_STRIDE], box[_SRC_STRIDE], box[_STREAMS]
        size, advance = box[_SIZE], box[_ADVANCE]
        undefined = 0
        for sweep in range(box[_SWEEPS]):
            dst_start, src_start = dst + box[_OFFSETS + 2 * sweep], src + box[_OFFSETS + 2 * sweep + 1]
            done = 0
            while done < size:
                at = min(done, size - advance)
                to, of = dst_start + at * dst_stride, src_start + at * src_stride
                if streams and to % CACHE_LINE == 0:
                    undefined |= _copy_tile(variant, True, to, of, steps)
                else:
                    undefined |= _copy_tile(variant, False, to, of, steps)
                done += advance
        return undefined

    # Cache files are named after the function. Processes that shared one could mix up its entries.
    copy_box.__qualname__ = f"copy_box_{variant:x}"
    return compile_function(copy_box)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _copy_tile(context: Any, variant: Any, streams: Any, dst: Any, src: Any, steps: Any) -> Any:
    """Copy one tile, and return 1 if a cast was undefined. `variant` and `streams` are constants."""
    cast, tile = _variants[variant.literal_value]

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Value]) -> Value:
        if streams.literal_value and not tile.fills_lines(cast.to.itemsize):
            return WORD(0)  # Never reached, so not worth compiling.
        code = VectorBuilder(builder.block)
        *_, to, of, both = arguments
        target = _Side(code, cast.to, to, code.extract_value(both, 0), streams.literal_value)
        source = _Side(code, cast.of, of, code.extract_value(both, 1))
        converter = Converter(code, cast)
        (_copy_line if tile.rows == 1 else _transpose)(code, converter, tile, target, source)
        builder.position_at_end(builder.block)
        return builder.zext(converter.undefined, WORD)

    return types.int64(variant, streams, dst, src, steps), emit


class _Side:
    """A tile's place in the source or the destination: a start, and pieces that lie `step` bytes apart."""

    def __init__(
        self, code: VectorBuilder, of: dtype, start: Value, step: Value, streams: bool = False
    ) -> None:
        self._code = code
        self._parts = 2 if of.is_complex else 1
        self._lane = lane_type(of.to_real())
        self._starts = [start]
        self._step = step
        self._write = code.stream if streams else code.write

    def _start(self, piece: int) -> Value:
        while len(self._starts) <= piece:
            self._starts.append(self._code.add(self._starts[-1], self._step))
        return self._starts[piece]

    def read(self, count: int, piece: int = 0) -> list[Value]:
        """The parts of `count` adjacent elements."""
        lanes = count * self._parts
        whole = self._code.read(self._start(piece), ir.VectorType(self._lane, lanes))
        return [self._code.pick(range(part, lanes, self._parts), whole) for part in range(self._parts)]

    def write(self, parts: list[Value], piece: int = 0) -> None:
        self._write(self._code.interleave(parts), self._start(piece))

    def gather(self, count: int) -> list[Value]:
        """The parts of the first element of each of `count` pieces."""
        code, size = self._code, self._lane.width // 8
        return [
            code.assemble([code.read(self._start(piece), self._lane, part * size) for piece in range(count)])
            for part in range(self._parts)
        ]

    def scatter(self, parts: list[Value]) -> None:
        for index, part in enumerate(parts):
            for piece, lane in enumerate(self._code.lanes(part)):
                self._code.write(lane, self._start(piece), index * self._lane.width // 8)


def _copy_line(code: VectorBuilder, converter: Converter, tile: Tile, dst: _Side, src: _Side) -> None:
    if tile.src == "same":
        parts = [code.pick([0] * tile.columns, part) for part in converter.convert(src.read(1))]
    else:
        parts = converter.convert(src.read(tile.columns) if tile.src == "block" else src.gather(tile.columns))
    (dst.write if tile.dst == "block" else dst.scatter)(parts)


def _transpose(code: VectorBuilder, converter: Converter, tile: Tile, dst: _Side, src: _Side) -> None:
    rows, columns = tile.rows, tile.columns
    if tile.src == "block":
        block = converter.convert(src.read(rows * columns))
        by_row = [
            [code.pick(range(row, rows * columns, rows), part) for part in block] for row in range(rows)
        ]
        if tile.dst == "block":
            order = [column * rows + row for row in range(rows) for column in range(columns)]
            by_row = [[code.pick(order, part) for part in block]]
    else:
        by_column = [converter.convert(src.read(rows, column)) for column in range(columns)]
        by_part = [list(part) for part in zip(*by_column, strict=True)]
        if tile.dst == "block":
            by_row = [[code.interleave(part) for part in by_part]]
        else:
            by_row = [list(row) for row in zip(*(_rows_of(code, part) for part in by_part), strict=True)]
    for row, parts in enumerate(by_row):
        dst.write(parts, row)


def _rows_of(code: VectorBuilder, vectors: list[Value]) -> list[Value]:
    """Transpose columns into rows, both counts being powers of two.

    Each round riffles the first half of the vectors with the second, as one shuffles a deck of cards.
    After log2(columns) rounds the lanes are in row order.
    """
    rows, columns = vectors[0].type.count, len(vectors)
    riffle = [lane for row in range(rows) for lane in (row, rows + row)]
    for _ in range(columns.bit_length() - 1):
        pairs = zip(vectors[: columns // 2], vectors[columns // 2 :], strict=True)
        vectors = [code.pick(half, *pair) for pair in pairs for half in (riffle[:rows], riffle[rows:])]
    while vectors[0].type.count < columns:
        joined = range(2 * vectors[0].type.count)
        vectors = [code.pick(joined, *pair) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    starts = range(0, vectors[0].type.count, columns)
    return [code.pick(range(start, start + columns), each) for each in vectors for start in starts]
