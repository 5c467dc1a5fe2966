"""The affine map between a quantized tensor's integers and the numbers that they stand for."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from npusim._layout import Layout
from npusim._layout.dtypes import dtype as DType
from npusim._native.geometry import Move
from npusim._tensors.storage import Array


class qscheme(enum.Enum):
    per_tensor_affine = enum.auto()
    per_channel_affine = enum.auto()
    per_channel_affine_float_qparams = enum.auto()

    def __repr__(self) -> str:
        return f"npusim.{self.name}"

    __str__ = __repr__


@dataclass(frozen=True, eq=False)
class Quantizer:
    """One scale and zero point as 0-d arrays, or one of each for every index along `axis`."""

    scales: Array
    zero_points: Array
    axis: int | None = None

    @property
    def scheme(self) -> qscheme:
        if self.axis is None:
            return qscheme.per_tensor_affine
        if self.zero_points.dtype.kind == "f":
            return qscheme.per_channel_affine_float_qparams
        return qscheme.per_channel_affine

    def of_view(self, base: Layout, move: Callable[[Layout], Move]) -> Quantizer:
        if self.axis is None:
            return self
        # To find which channels remain, take the same view of a layout in which each offset is a channel number.
        numbering = base.restrided(base.shape, tuple(int(dim == self.axis) for dim in range(len(base.shape))))
        if move(base).origins is None:
            raise RuntimeError("Setting strides is possible only on uniformly quantized tensors")
        channels, first, origins = move(numbering)
        if origins and self.axis in origins:
            axis = origins.index(self.axis)
            kept = first + np.arange(channels.shape[axis]) * channels.strides[axis]
            return Quantizer(self.scales[kept], self.zero_points[kept], axis)
        if any(stride and size > 1 for size, stride in zip(channels.shape, channels.strides, strict=True)):
            raise RuntimeError("Setting strides is possible only on uniformly quantized tensors")
        return Quantizer(self.scales[first, ...], self.zero_points[first, ...])

    def _along(self, rank: int) -> tuple[Array, Array]:
        shape = () if self.axis is None else (-1, *[1] * (rank - self.axis - 1))
        return self.scales.astype(np.float32).reshape(shape), self.zero_points.reshape(shape)

    def quantize(self, values: Array, dtype: DType) -> Array:
        scales, zero_points = self._along(values.ndim)
        scaled = values.astype(np.float32) * (np.float32(1) / scales)
        fractional = self.zero_points.dtype.kind == "f"
        codes = np.rint(scaled + zero_points) if fractional else np.rint(scaled) + zero_points
        limits = np.iinfo(dtype.carrier)
        clipped: Array = np.fmax(np.fmin(codes, np.float64(limits.max)), limits.min)
        return clipped.astype(dtype.carrier)

    def dequantize(self, codes: Array) -> Array:
        scales, zero_points = self._along(codes.ndim)
        values: Array = (codes - zero_points).astype(np.float32) * scales
        return values
