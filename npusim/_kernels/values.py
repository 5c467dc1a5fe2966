"""Between carriers and plain values: for filling, reading back, arithmetic and packing."""

from __future__ import annotations

import functools
import math

import numpy as np

from npusim._kernels.casts import Array, Cast, decode
from npusim._kernels.copies import copy_kernel, require_numbers
from npusim._kernels.minifloats import FORMATS
from npusim._layout import dtypes
from npusim._layout.dtypes import dtype

PACKED = (dtypes.float4_e2m1fn_x2, dtypes.float4_e1m2fn_x2, dtypes.int4)
# Where numpy's much quicker conversion of a Python number equals PyTorch's.
_NUMPY_AGREES = {float: (dtypes.float32, dtypes.float64), int: (dtypes.int32, dtypes.int64)}


def to_values(array: Array, of: dtype) -> Array:
    """A carrier's exact values in a dtype of numpy's own: the array itself, or a float32 or complex64 copy.

    Quantized types give their integers.
    """
    if of.is_native or of.is_quantized:
        return array
    return _converted(array, dtypes.complex64 if of.is_complex else dtypes.float32, of)


def from_values(values: Array, to: dtype) -> Array:
    """A carrier of these numpy values, cast as PyTorch casts them. It may be `values` itself."""
    values = np.asarray(values)
    of = dtypes.from_numpy(values.dtype)
    return _converted(values.view(of.carrier), to, of)


def _converted(array: Array, to: dtype, of: dtype) -> Array:
    if to is of:
        return array
    result = np.empty_like(array, to.carrier)
    copy_kernel(to, of)(result, array)
    return result


def from_scalar(value: complex, to: dtype) -> Array:
    """A 0-d carrier of a Python number. Like `torch.Tensor.fill_`, it refuses a number that does not fit."""
    require_numbers("fill_", to)
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float | complex):
        raise TypeError(f"expected a number, not {type(value).__name__}")
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        raise OverflowError("int too big to convert")
    if to is not dtypes.bool and not _fits(value, to):
        raise RuntimeError(f"value cannot be converted to type {to.name} without overflow")
    if to in _NUMPY_AGREES.get(type(value), ()):
        return np.array(value, to.carrier)
    return from_values(np.array(value), to)


def _fits(value: complex, to: dtype) -> bool:
    if isinstance(value, complex):
        return (to.is_complex or value.imag == 0) and _fits(value.real, to) and _fits(value.imag, to)
    low, high, has_infinity, has_nan = _limits(to)
    if isinstance(value, int):
        # Unsigned types take negative integers too, which wrap.
        return (low if to.is_signed else -high) <= value <= high
    if math.isnan(value):
        return has_nan
    return low <= value <= high or (has_infinity and math.isinf(value))


@functools.cache
def _limits(of: dtype) -> tuple[float, float, bool, bool]:
    """The lowest and highest finite values, and whether there are infinities and NaNs."""
    if of.kind in ("signed", "unsigned"):
        return np.iinfo(of.carrier).min, np.iinfo(of.carrier).max, False, False
    if of in FORMATS:
        values = FORMATS[of].values
        finite = values[np.isfinite(values)]
        return float(finite.min()), float(finite.max()), bool(np.isinf(values).any()), bool(FORMATS[of].nans)
    if of is dtypes.bfloat16:
        high = float.fromhex("0x1.fep127")
    else:
        # PyTorch checks a complex32 as the complex64 that it is made from.
        high = float(np.finfo(np.float32 if of is dtypes.complex32 else of.carrier).max)
    return -high, high, True, True


def pack(values: Array, to: dtype) -> Array:
    """Cast numpy values to FP4 or int4, two to a byte, the first in the low half. The last size is halved.

    FP4 saturates. int4 keeps the low bits, as other integers do.
    """
    _require_packed(values, to)
    if values.shape[-1] % 2:
        raise RuntimeError(f"the last dimension must be even to pack it as {to.name}, not {values.shape[-1]}")
    codes = np.empty(values.shape, np.uint8)
    of = dtypes.from_numpy(values.dtype)
    Cast(dtypes.uint8 if to is dtypes.int4 else to, of).run(codes, values.view(of.carrier))
    return codes[..., 0::2] & 0xF | codes[..., 1::2] << 4


def unpack(array: Array, of: dtype) -> Array:
    """The values in packed bytes: float32 for FP4, int8 for int4. The last size is doubled."""
    _require_packed(array, of)
    codes = np.empty((*array.shape[:-1], 2 * array.shape[-1]), np.uint8)
    codes[..., 0::2] = array & 0xF
    codes[..., 1::2] = array >> 4
    return (codes << 4).view(np.int8) >> 4 if of is dtypes.int4 else decode(codes, of)


def _require_packed(array: Array, of: dtype) -> None:
    if of not in PACKED:
        raise TypeError(f"{of} is not packed two to a byte")
    if not array.ndim:
        raise RuntimeError(f"a tensor needs at least one dimension to be cast to or from {of.name}")
