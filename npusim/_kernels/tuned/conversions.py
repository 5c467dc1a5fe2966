"""`Cast` as vector code. Elements are integer lanes, and a complex one is a list of two vectors."""

from __future__ import annotations

import functools

import numpy as np
from llvmlite import ir

from npusim._kernels.casts import Cast, defined_range, truncation_type
from npusim._kernels.minifloats import FORMATS
from npusim._kernels.tuned.minifloats import narrow, round_to_even, widen
from npusim._kernels.tuned.vectors import BIT, DOUBLE, HALF, INT, SINGLE, Value, VectorBuilder, vector
from npusim._layout import dtypes
from npusim._layout.dtypes import dtype

_FLOATS = {dtypes.float16: HALF, dtypes.float32: SINGLE, dtypes.float64: DOUBLE}


def lane_type(of: dtype) -> ir.IntType:
    return ir.IntType(8 * of.itemsize)


class Converter:
    """Writes conversions into a function, and notes in `undefined` whether any lane's was undefined."""

    def __init__(self, code: VectorBuilder, cast: Cast) -> None:
        self._code = code
        self._cast = cast
        self.undefined = BIT(0)

    def convert(self, parts: list[Value]) -> list[Value]:
        """The destination's parts (one, or two if it is complex) from the source's."""
        code = self._code
        cast = self._cast
        to = cast.to.to_real()
        if cast.to is dtypes.bool and cast.of is not dtypes.bool:
            truth = functools.reduce(code.or_, map(self._is_nonzero, parts))
            return [code.zext(truth, vector(lane_type(to), truth))]
        if cast.to is not cast.of:
            parts = [self._convert_part(part) for part in (parts if cast.to.is_complex else parts[:1])]
            if cast.to.is_complex and not cast.of.is_complex:
                parts.append(parts[0].type(0))
        return [self._negate(part) if cast.negates_part(index) else part for index, part in enumerate(parts)]

    def _negate(self, bits: Value) -> Value:
        if self._cast.to.kind in ("signed", "unsigned"):
            return self._code.sub(bits.type(0), bits)
        return self._code.xor(bits, bits.type(1 << (bits.type.element.width - 1)))

    def _is_nonzero(self, bits: Value) -> Value:
        if self._cast.of.kind in ("signed", "unsigned"):
            return self._code.icmp_unsigned("!=", bits, bits.type(0))
        values = self._decode(bits)
        return self._code.fcmp_unordered("!=", values, values.type(0.0))

    def _convert_part(self, bits: Value) -> Value:
        code = self._code
        of = self._cast.of.to_real()
        to = self._cast.to.to_real()
        if of is self._cast.to:
            return bits
        if of is to is dtypes.float16:
            # PyTorch makes a complex32 through float32, which quiets a NaN. LLVM would skip the round trip.
            is_nan = code.icmp_unsigned(">", code.and_(bits, bits.type(0x7FFF)), bits.type(0x7C00))
            return code.select(is_nan, code.or_(bits, bits.type(0x200)), bits)
        if of is dtypes.bool:
            bits = code.zext(code.icmp_unsigned("!=", bits, bits.type(0)), bits.type)
        if of.is_floating_point:
            values = self._decode(bits)
            return self._encode(values) if to.is_floating_point else self._truncate(values)
        if to.is_floating_point:
            floats = vector(DOUBLE if to is dtypes.float64 else SINGLE, bits)
            return self._encode((code.sitofp if of.is_signed else code.uitofp)(bits, floats))
        result = vector(lane_type(to), bits)
        if to.itemsize < of.itemsize:
            return code.trunc(bits, result)
        return code.sext(bits, result) if of.is_signed else code.zext(bits, result)

    def _decode(self, bits: Value) -> Value:
        """A floating source's values, as singles or doubles."""
        code = self._code
        of = self._cast.of.to_real()
        if of in FORMATS:
            return widen(code, FORMATS[of], bits)
        if of is dtypes.bfloat16:
            wide = code.zext(bits, vector(INT, bits))
            return code.bitcast(code.shl(wide, wide.type(16)), vector(SINGLE, bits))
        values = code.bitcast(bits, vector(_FLOATS[of], bits))
        return code.fpext(values, vector(SINGLE, bits)) if of is dtypes.float16 else values

    def _encode(self, values: Value) -> Value:
        code = self._code
        to = self._cast.to.to_real()
        result = vector(lane_type(to), values)
        if to is dtypes.float64:
            return code.bitcast(code.fpext(values, vector(DOUBLE, values)), result)
        singles = code.fptrunc(values, vector(SINGLE, values))
        if to is dtypes.float16:
            return code.bitcast(code.fptrunc(singles, vector(HALF, values)), result)
        if to in FORMATS:
            return narrow(code, FORMATS[to], singles)
        bits = code.bitcast(singles, vector(INT, values))
        if to is dtypes.bfloat16:
            is_nan = code.fcmp_unordered("uno", singles, singles)
            nan = bits.type(self._cast.bfloat16_nan)
            return code.trunc(code.select(is_nan, nan, round_to_even(code, bits, 16)), result)
        return bits

    def _truncate(self, values: Value) -> Value:
        code = self._code
        to = self._cast.to
        number = values.type
        if self._cast.on_device:
            low, high = defined_range(to, np.dtype(np.float64 if number.element == DOUBLE else np.float32))
            outside = code.or_(
                code.fcmp_unordered("<", values, number(low)), code.fcmp_ordered(">=", values, number(high))
            )
            mask = code.bitcast(outside, ir.IntType(number.count))
            self.undefined = code.or_(self.undefined, code.icmp_unsigned("!=", mask, mask.type(0)))
        through = vector(lane_type(truncation_type(to)), values)
        limit = 2.0 ** (through.element.width - 1)
        too_high = code.fcmp_ordered(">=", values, number(limit))
        if to is dtypes.uint64:
            wraps = code.fcmp_ordered("<", values, number(2 * limit))
            wrapped = code.select(wraps, code.fsub(values, number(2 * limit)), number(0.0))
            values = code.select(too_high, wrapped, values)
        fits = code.fcmp_ordered(">", values, number(-limit))
        fits = code.and_(fits, code.fcmp_ordered("<", values, number(limit)))
        whole = code.fptosi(code.select(fits, values, number(-limit)), through)
        if self._cast.saturates:
            whole = code.select(too_high, through(int(limit) - 1), whole)
            whole = code.select(code.fcmp_unordered("uno", values, values), through(0), whole)
        return code.trunc(whole, vector(lane_type(to), values))
