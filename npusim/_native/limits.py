"""`finfo` and `iinfo`: the range and precision of a dtype."""

import math

import numpy as np

from npusim import _kernels as kernels
from npusim._layout import dtypes


class finfo:
    def __init__(self, type: dtypes.dtype = dtypes.float32) -> None:
        if not isinstance(type, dtypes.dtype) or type.kind not in ("float", "complex"):
            raise TypeError(f"finfo() requires a floating point type, not {type!r}. Use iinfo for integers.")
        real = type.to_real()
        self.dtype = real.name
        self.bits = 8 * real.itemsize
        if real.itemsize > 1:
            limits = np.finfo(real.carrier) if real.is_native else _ml_finfo(real)
            self.min = float(limits.min)
            self.max = float(limits.max)
            self.eps = float(limits.eps)
            self.tiny = float(limits.smallest_normal)
        else:
            values = kernels.to_values(np.arange(256, dtype=np.uint8), real)
            finite = values[np.isfinite(values)]
            self.min = float(finite.min())
            self.max = float(finite.max())
            self.eps = float(finite[finite > 1].min() - 1)
            # HiFloat8 tapers; its denormals begin below 2**-15.
            self.tiny = 2.0**-15 if real is dtypes.hifloat8 else float(_ml_finfo(real).smallest_normal)
        self.smallest_normal = self.tiny
        self.resolution = 10.0 ** -math.floor(-math.log10(self.eps))

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, dtype={self.dtype})"


def _ml_finfo(dtype: dtypes.dtype) -> "np.finfo[np.floating]":
    import ml_dtypes

    limits: np.finfo[np.floating] = ml_dtypes.finfo(dtype.numpy)
    return limits


class iinfo:
    def __init__(self, type: dtypes.dtype) -> None:
        if not isinstance(type, dtypes.dtype) or type.kind not in ("signed", "unsigned", "quantized"):
            raise TypeError(f"iinfo() requires an integer type, not {type!r}. Use finfo for floats.")
        limits = np.iinfo(type.carrier)
        self.dtype = type.name
        self.bits = limits.bits
        self.min = limits.min
        self.max = limits.max

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"
