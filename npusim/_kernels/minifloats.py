"""Floats of eight bits or fewer. Each is a table of its values, and rounds through a second table."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from npusim._layout import dtypes

# No format here keeps more than three mantissa bits. A float32 therefore rounds as its top 14 bits do, once
# the last of them is set if any lower bit is: sign, exponent, three kept bits, the half bit, a sticky bit.
DROPPED_BITS = 18
DROPPED_MASK = (1 << DROPPED_BITS) - 1


@dataclass(frozen=True, eq=False)
class Minifloat:
    """A format, whose codes are given here without their `sign` bit.

    `overflow` is the code for values too large, or None to saturate. `nans` maps each NaN code to the bits
    of the float32 that PyTorch widens it to. A NaN at the code `sign` takes the place of negative zero.
    """

    mantissa_bits: int
    bias: int
    largest: int
    sign: int
    overflow: int | None = None
    nans: dict[int, int] = field(default_factory=dict)

    @property
    def nan(self) -> int:
        """The code that a NaN is cast to: zero in a format that has none."""
        return max(self.nans, default=0)

    def magnitudes(self) -> dict[int, float]:
        """What each code stands for, and one step more: a value that rounds to that step has overflowed."""
        one = 1 << self.mantissa_bits
        return {
            code: (code % one / one + (code >= one)) * 2.0 ** (max(code // one, 1) - self.bias)
            for code in range(self.largest + 2)
        }

    def nearest(self, sizes: NDArray[np.float32]) -> NDArray[np.intp]:
        """The code for each magnitude, with ties going to the even one."""
        down, up = self._candidates(sizes)
        return np.where(down % 2 == 0, down, up)

    def _candidates(self, sizes: NDArray[np.float32]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The nearest codes if ties go down, and if they go up."""
        magnitudes = self.magnitudes()
        codes = np.array(sorted(magnitudes, key=magnitudes.__getitem__))
        steps = np.array(sorted(magnitudes.values()))
        middles = (steps[:-1] + steps[1:]) / 2
        return codes[middles.searchsorted(sizes, "left")], codes[middles.searchsorted(sizes, "right")]

    @functools.cached_property
    def values(self) -> NDArray[np.float32]:
        """The value of each of the 256 bytes. Bits above the sign are ignored."""
        codes = np.arange(256) % (2 * self.sign or 256)
        unsigned = codes & ~self.sign
        magnitudes = self.magnitudes()
        magnitudes[self.largest + 1] = np.inf
        bits = np.array([magnitudes.get(code, 0) for code in unsigned.tolist()], np.float32).view(np.uint32)
        for code, widened in self.nans.items():
            bits[unsigned == code] = widened
        bits[codes != unsigned] |= 1 << 31
        if self.sign in self.nans:
            bits[self.sign] = self.nans[self.sign]
        return bits.view(np.float32)

    @functools.cached_property
    def rounding(self) -> NDArray[np.uint8]:
        """The code nearest to each float32, indexed by its top bits as `encode` forms them."""
        samples = (np.arange(1 << (32 - DROPPED_BITS), dtype=np.uint32) << DROPPED_BITS).view(np.float32)
        is_nan = np.isnan(samples)
        nearest = self.nearest(np.where(is_nan, 0, np.abs(samples)))
        nearest[nearest == self.largest + 1] = self.overflow or self.largest
        nearest[is_nan] = self.nan
        negative = np.signbit(samples)
        if self.sign in self.nans:
            negative &= nearest != 0
        return np.where(negative, nearest | self.sign, nearest).astype(np.uint8)

    def encode(self, values: NDArray[np.float32]) -> NDArray[np.uint8]:
        bits = values.view(np.uint32)
        sticky = (bits & DROPPED_MASK) + DROPPED_MASK
        return self.rounding.take((bits | sticky) >> DROPPED_BITS)


class PowersOfTwo(Minifloat):
    """E8M0, a bare exponent. Ties go up, and PyTorch rounds up everything between the first two codes."""

    def magnitudes(self) -> dict[int, float]:
        return {code: 2.0 ** (code - self.bias) for code in range(self.largest + 2)}

    def nearest(self, sizes: NDArray[np.float32]) -> NDArray[np.intp]:
        _, up = self._candidates(sizes)
        return np.maximum(up, sizes > 2.0**-self.bias)


class Tapered(Minifloat):
    """HiFloat8: a prefix says how many bits the exponent takes, and the mantissa the rest. Ties go up."""

    def magnitudes(self) -> dict[int, float]:
        magnitudes = {0: 0.0} | {code: 2.0 ** (code - self.bias) for code in range(1, 8)}
        for prefix, exponent_bits, mantissa_bits in (
            (8, 0, 3),
            (16, 1, 3),
            (32, 2, 3),
            (64, 3, 2),
            (96, 4, 1),
        ):
            # The exponent is a sign and a magnitude whose leading one is not stored.
            leading_one = (1 << exponent_bits) // 2
            for rest in range(1 << (exponent_bits + mantissa_bits)):
                stored, mantissa = divmod(rest, 1 << mantissa_bits)
                exponent = leading_one + stored if stored < leading_one else -stored
                magnitudes[prefix + rest] = (1 + mantissa / (1 << mantissa_bits)) * 2.0**exponent
        return magnitudes

    def nearest(self, sizes: NDArray[np.float32]) -> NDArray[np.intp]:
        _, up = self._candidates(sizes)
        return up


_E5M2_NANS = {0x7D: 0x7FE00000, 0x7E: 0x7FC00000, 0x7F: 0x7FE00000}

FORMATS: dict[dtypes.dtype, Minifloat] = {
    dtypes.float8_e4m3fn: Minifloat(3, bias=7, largest=0x7E, sign=0x80, nans={0x7F: 0x7FF00000}),
    dtypes.float8_e5m2: Minifloat(2, bias=15, largest=0x7B, sign=0x80, overflow=0x7C, nans=_E5M2_NANS),
    dtypes.float8_e4m3fnuz: Minifloat(
        3, bias=8, largest=0x7F, sign=0x80, overflow=0x80, nans={0x80: 0x7F800001}
    ),
    dtypes.float8_e5m2fnuz: Minifloat(
        2, bias=16, largest=0x7F, sign=0x80, overflow=0x80, nans={0x80: 0x7F800001}
    ),
    dtypes.float8_e8m0fnu: PowersOfTwo(
        0, bias=127, largest=0xFE, sign=0, overflow=0xFF, nans={0xFF: 0x7F800001}
    ),
    dtypes.hifloat8: Tapered(3, bias=23, largest=0x6E, sign=0x80, overflow=0x6F, nans={0x80: 0x7FC00000}),
    dtypes.float6_e2m3: Minifloat(3, bias=1, largest=0x1F, sign=0x20),
    dtypes.float6_e3m2: Minifloat(2, bias=3, largest=0x1F, sign=0x20),
    dtypes.float4_e2m1fn_x2: Minifloat(1, bias=1, largest=0x7, sign=0x8),
    dtypes.float4_e1m2fn_x2: Minifloat(2, bias=1, largest=0x7, sign=0x8),
}
