"""Floats of eight bits or fewer as vector code.

Their tables define them, but a CPU looks up one lane at a time. Formats that are laid out like IEEE's are
several times faster by arithmetic.
"""

from __future__ import annotations

import numpy as np

from npusim._kernels.minifloats import DROPPED_BITS, DROPPED_MASK, Minifloat, Tapered
from npusim._kernels.tuned.vectors import BYTE, INT, SINGLE, Value, VectorBuilder, vector

_MANTISSA_BITS = 23
_BIAS = 127


def widen(code: VectorBuilder, of: Minifloat, codes: Value) -> Value:
    """The singles that these codes stand for."""
    integer = vector(INT, codes)
    single = vector(SINGLE, codes)
    if isinstance(of, Tapered):
        return code.bitcast(code.look_up("values", of.values, codes), single)
    codes = code.zext(codes, integer)
    unsigned = code.and_(codes, integer(of.sign - 1))
    normal = code.shl(unsigned, integer(_MANTISSA_BITS - of.mantissa_bits))
    bits = code.add(normal, integer((_BIAS - of.bias) << _MANTISSA_BITS))
    if of.mantissa_bits:
        subnormal = code.fmul(code.sitofp(unsigned, single), single(float(of.values[1])))
        is_subnormal = code.icmp_signed("<", unsigned, integer(1 << of.mantissa_bits))
        bits = code.select(is_subnormal, code.bitcast(subnormal, integer), bits)
    table = of.values.view(np.uint32).tolist()
    for special in (0, *range(of.largest + 1, of.sign or 256)):
        bits = code.select(code.icmp_signed("==", unsigned, integer(special)), integer(table[special]), bits)
    if of.sign:
        sign = code.and_(codes, integer(of.sign))
        bits = code.or_(bits, code.shl(sign, integer(32 - of.sign.bit_length())))
    if of.sign in of.nans:
        bits = code.select(code.icmp_signed("==", codes, integer(of.sign)), integer(table[of.sign]), bits)
    return code.bitcast(bits, single)


def narrow(code: VectorBuilder, to: Minifloat, singles: Value) -> Value:
    """The codes nearest to these singles."""
    integer = vector(INT, singles)
    single = singles.type
    bits = code.bitcast(singles, integer)
    if type(to) is not Minifloat:
        sticky = code.add(code.and_(bits, integer(DROPPED_MASK)), integer(DROPPED_MASK))
        return code.look_up("rounding", to.rounding, code.lshr(code.or_(bits, sticky), integer(DROPPED_BITS)))

    size = code.and_(bits, integer(0x7FFFFFFF))
    rounded = round_to_even(code, size, _MANTISSA_BITS - to.mantissa_bits)
    normal = code.sub(rounded, integer((_BIAS - to.bias) << to.mantissa_bits))
    # Adding a float whose last place is the smallest subnormal makes the CPU round to a count of those.
    anchor = single(float(to.values[1]) * 2**_MANTISSA_BITS)
    anchored = code.fadd(code.bitcast(size, single), anchor)
    subnormal = code.sub(code.bitcast(anchored, integer), code.bitcast(anchor, integer))
    is_subnormal = code.icmp_signed("<", size, integer((_BIAS + 1 - to.bias) << _MANTISSA_BITS))
    codes = code.select(is_subnormal, subnormal, normal)

    highest = integer(to.overflow or to.largest)
    codes = code.select(code.icmp_signed(">", codes, highest), highest, codes)
    codes = code.select(code.fcmp_unordered("uno", singles, singles), integer(to.nan), codes)
    negative = code.icmp_signed("<", bits, integer(0))
    if to.sign in to.nans:
        negative = code.and_(negative, code.icmp_signed("!=", codes, integer(0)))
    return code.trunc(code.select(negative, code.or_(codes, integer(to.sign)), codes), vector(BYTE, codes))


def round_to_even(code: VectorBuilder, bits: Value, dropped: int) -> Value:
    """Shift right, rounding to nearest and ties to even."""
    integer = bits.type
    odd = code.and_(code.lshr(bits, integer(dropped)), integer(1))
    return code.lshr(code.add(code.add(bits, integer((1 << (dropped - 1)) - 1)), odd), integer(dropped))
