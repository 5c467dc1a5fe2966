"""PyTorch's conversions between dtypes, in numpy. `npusim._kernels.tuned` gives the same bits faster."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npusim._kernels.minifloats import FORMATS
from npusim._layout import dtypes
from npusim._layout.dtypes import dtype

Array = NDArray[Any]
CopyKernel = Callable[[Array, Array], bool | None]

# Elements converted at a time, so that the temporaries stay in the cache.
_PIECE = 1 << 15
_MAX_DIMENSIONS = 64


@dataclass(frozen=True)
class Cast:
    """What a copy does to each element: `of` is the source's dtype, and `to` the destination's.

    As in PyTorch, `conj` and `neg` apply after the conversion.
    """

    to: dtype
    of: dtype
    conj: bool = False
    neg: bool = False
    on_device: bool = False

    @property
    def keeps_bits(self) -> bool:
        return self.to is self.of and not self.conj and not self.neg

    @property
    def truncates(self) -> bool:
        """Whether floats become integers, which C++ leaves undefined for NaN and out of range."""
        return self.of.kind in ("float", "complex") and self.to.kind in ("signed", "unsigned")

    @property
    def saturates(self) -> bool:
        return self.on_device and self.to is dtypes.int32

    @property
    def bfloat16_nan(self) -> int:
        """PyTorch's vectorised conversions set every bit of a NaN; its others give the usual one."""
        return 0xFFFF if self.of in (dtypes.float32, dtypes.float64) else 0x7FC0

    def negates_part(self, index: int) -> bool:
        """Whether the real part (0) or the imaginary part (1) changes sign. Two changes cancel out."""
        conjugated = self.conj and index == 1
        return self.neg != conjugated

    def run(self, dst: Array, src: Array) -> bool:
        """Copy between carriers of equal shape. True means that the device met an undefined cast."""
        if not dst.size:
            return False
        with np.errstate(all="ignore"):
            if dst.size <= _PIECE:
                if not 0 < dst.ndim < _MAX_DIMENSIONS:
                    # numpy makes scalars of 0-d results, and a complex number's parts need a spare axis.
                    dst = dst.squeeze()[None]
                    src = src.squeeze()[None]
                return self._convert(dst, src)
            flags: Any = ["external_loop", "buffered", "copy_if_overlap"]
            with np.nditer([dst, src], flags, [["writeonly"], ["readonly"]], buffersize=_PIECE) as pieces:
                return sum(self._convert(*piece) for piece in pieces) > 0

    def _convert(self, dst: Array, src: Array) -> bool:
        if (self.to.is_complex or self.of.is_complex) and np.may_share_memory(dst, src):
            src = src.copy()
        sources = parts(src, self.of)
        if self.to is not self.of:
            sources = [decode(part, self.of) for part in sources]
        if self.to is dtypes.bool:
            dst[...] = functools.reduce(np.logical_or, sources)
            return False
        undefined = self.on_device and self.truncates and not _all_defined(sources[0], self.to)
        for index, target in enumerate(parts(dst, self.to)):
            if index == len(sources):
                target[...] = 0
            else:
                target[...] = sources[index] if self.to is self.of else self._encode(sources[index])
            if self.negates_part(index):
                _negate(target, self.to)
        return undefined

    def _encode(self, values: Array) -> Array:
        """Real values as the destination's type, or as anything that assignment turns into it correctly."""
        to = self.to.to_real()
        if self.of.to_real() is self.to:
            return values
        values = _widen(values)
        if self.truncates:
            return _saturate(values) if self.saturates else _truncate(values, to)
        if not to.is_floating_point or to in (dtypes.float32, dtypes.float64):
            return values
        # Every narrower float is rounded from float32, so a float64 or a large integer is rounded twice.
        singles = values.astype(np.float32, copy=False)
        if to is dtypes.float16:
            return _quiet(singles)
        if to is dtypes.bfloat16:
            bits = singles.view(np.uint32)
            return np.where(np.isnan(singles), self.bfloat16_nan, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return FORMATS[to].encode(singles)


def parts(array: Array, of: dtype) -> list[Array]:
    """Views of a complex carrier's real and imaginary parts; any other carrier is its own one part."""
    if not of.is_complex:
        return [array]
    pairs = array[..., None].view(of.to_real().carrier)
    return [pairs[..., 0], pairs[..., 1]]


def decode(array: Array, of: dtype) -> Array:
    """A real carrier's exact values in a dtype of numpy's own: the array itself, or float32."""
    if of in FORMATS:
        return FORMATS[of].values.take(array)
    if of is dtypes.bfloat16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array


@functools.cache
def defined_range(to: dtype, floats: np.dtype[Any]) -> tuple[float, float]:
    """The floats `low <= x < high` that are in an integer type's range once their fraction is dropped."""
    limits = np.iinfo(to.carrier)
    just_below = floats.type(limits.min - 1)
    low = np.nextafter(just_below, floats.type(0)) if int(just_below) < limits.min else just_below
    return float(low), float(limits.max + 1)


def truncation_type(to: dtype) -> dtype:
    """The signed type that PyTorch's x86 code truncates a float to, before it keeps the low bits."""
    return dtypes.int32 if to in (dtypes.int8, dtypes.int16, dtypes.uint16, dtypes.int32) else dtypes.int64


def _all_defined(values: Array, to: dtype) -> bool:
    values = _widen(values)
    low, high = defined_range(to, values.dtype)
    return bool(low <= values.min() and values.max() < high)


def _truncate(values: Array, to: dtype) -> Array:
    """x86's answer on every CPU: what does not fit in the truncation type becomes its lowest value."""
    through = truncation_type(to)
    limit = 2.0 ** (8 * through.itemsize - 1)
    if to is dtypes.uint64:
        values = np.where(values >= limit, np.where(values < 2 * limit, values - 2 * limit, 0), values)
    return np.where(np.abs(values) < limit, values, -limit).astype(through.carrier)


def _saturate(values: Array) -> Array:
    limits = np.iinfo(np.int32)
    return np.where(np.isnan(values), 0, values).astype(np.float64).clip(limits.min, limits.max)


def _widen(values: Array) -> Array:
    return _quiet(values.astype(np.float32)) if values.dtype == np.float16 else values


def _quiet(singles: Array) -> Array:
    """Make signalling NaNs quiet, as the CPU's float16 conversions do and numpy's do not."""
    return singles * np.float32(1)


def _negate(part: Array, of: dtype) -> None:
    if of is dtypes.bfloat16:
        part ^= 0x8000
    else:
        part[...] = -part
