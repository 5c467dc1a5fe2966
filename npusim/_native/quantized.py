"""Making, reading and copying quantized tensors."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from npurt import current_runtime
from npusim._layout import Layout, MemoryFormat, dtypes, in_format, is_contiguous, suggest_memory_format
from npusim._native import interop
from npusim._native.arguments import Number, check_tensor, is_tensor
from npusim._native.operators import allocate_beside, check_same_device, compute, run
from npusim._native.quantizer import Quantizer
from npusim._native.traits import marked, traits_of
from npusim._tensors import copying
from npusim._tensors.storage import Array

if TYPE_CHECKING:
    from npusim._native.tensor import Tensor

_CODES = {dtypes.qint8: dtypes.int8, dtypes.quint8: dtypes.uint8, dtypes.qint32: dtypes.int32}


def make_quantizer(layout: Layout, scales: Any, zero_points: Any, axis: int | None = None) -> Quantizer:
    """Check a quantized tensor's parameters, which are numbers, or vectors along `axis`."""
    dtype = layout.dtype
    if dtype not in _CODES:
        if dtype.is_quantized:
            raise current_runtime().refuse(f"quantizing to the packed type {dtype.name}")
        raise RuntimeError(f"expected a quantized dtype such as quint8, not {dtype.scalar_type}")
    scales, zero_points = (np.array(interop.values(v) if is_tensor(v) else v) for v in (scales, zero_points))
    if axis is not None and not 0 <= axis < len(layout.shape):
        raise RuntimeError(
            f"Channel axis {axis} is out of range for a tensor of {len(layout.shape)} dimensions"
        )
    wanted = () if axis is None else (layout.shape[axis],)
    if scales.shape != wanted or zero_points.shape != wanted:
        raise RuntimeError(
            f"scales and zero_points must have shape {list(wanted)}, "
            f"not {list(scales.shape)} and {list(zero_points.shape)}"
        )
    if zero_points.dtype.kind == "f" and axis is None:
        raise TypeError("zero_point must be an integer")
    limits = np.iinfo(dtype.carrier)
    if not np.all((limits.min <= zero_points) & (zero_points <= limits.max)):
        raise RuntimeError(f"zero_point is out of range: {dtype.name} holds {limits.min} to {limits.max}")
    if zero_points.dtype.kind == "f":
        return Quantizer(scales.astype(np.float32), zero_points.astype(np.float32), axis)
    return Quantizer(scales.astype(np.float64), zero_points.astype(np.int64), axis)


def quantizer_of(input: Tensor, per_channel: bool | None = None) -> Quantizer:
    quantizer = traits_of(input).quantizer
    if quantizer is None:
        raise NotImplementedError(f"this needs a quantized tensor, not one of {input.dtype}")
    if per_channel is not None and per_channel != (quantizer.axis is not None):
        raise RuntimeError(f"a tensor with the scheme {quantizer.scheme.name} has no such parameter")
    return quantizer


def _packed_like(input: Tensor, dtype: dtypes.dtype) -> Layout:
    return in_format(input.layout.shape, dtype, suggest_memory_format(input.layout))


def _quantize(input: Tensor, dtype: dtypes.dtype, *parameters: Any) -> Tensor:
    check_tensor(input, "quantize")
    if input.layout.dtype is not dtypes.float32:
        raise RuntimeError(f"Quantize only works on Float Tensor, got {input.layout.dtype.scalar_type}")
    layout = _packed_like(input, dtype)
    quantizer = make_quantizer(layout, *parameters)
    result = marked(allocate_beside(input, layout), quantizer=quantizer)
    return _store(result, quantizer, input.resolve_neg())


def _store(dst: Tensor, quantizer: Quantizer, src: Tensor) -> Tensor:
    return run("quantize", partial(_quantize_into, quantizer, dst.layout.dtype), (src,), dst)


def _quantize_into(quantizer: Quantizer, dtype: dtypes.dtype, values: Array, out: Array) -> None:
    with np.errstate(all="ignore"):
        out[...] = quantizer.quantize(values, dtype)


def quantize_per_tensor(input: Tensor, scale: float, zero_point: int, dtype: dtypes.dtype) -> Tensor:
    return _quantize(input, dtype, scale, zero_point)


def quantize_per_channel(
    input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: dtypes.dtype
) -> Tensor:
    return _quantize(input, dtype, scales, zero_points, axis)


def dequantize(input: Tensor) -> Tensor:
    quantizer = traits_of(input).quantizer
    if quantizer is None:
        return input.to(dtypes.float32)
    result = allocate_beside(input, _packed_like(input, dtypes.float32))
    return compute("dequantize", quantizer.dequantize, (input,), result)


def int_repr(input: Tensor) -> Tensor:
    quantizer_of(input)
    result = allocate_beside(input, _packed_like(input, _CODES[input.layout.dtype]))
    return compute("int_repr", np.asarray, (input,), result)


def fill(input: Tensor, quantizer: Quantizer, value: Number) -> Tensor:
    values = np.broadcast_to(np.float32(value.real), input.layout.shape)
    return run("fill_", partial(_quantize_into, quantizer, input.layout.dtype, values), (), input)


def copy(dst: Tensor, src: Tensor, non_blocking: bool) -> None:
    """`copy_` with a quantized side. Floats are quantized as `dst` is; integers bring their parameters."""
    own = traits_of(dst).quantizer
    given = traits_of(src).quantizer
    if own is None:
        raise RuntimeError(
            "Copying from quantized Tensor to non-quantized Tensor is not allowed, "
            "please use dequantize to get a float Tensor from a quantized Tensor"
        )
    if given is None:
        _check_float_source(dst, src)
        _store(dst, own, src.resolve_neg())
        return
    if own.scheme is not given.scheme:
        raise RuntimeError("Quantized Copy only works with same qscheme")
    if dst.layout.dtype is not src.layout.dtype:
        raise RuntimeError(f"Quantized Copy needs one dtype, but got {dst.dtype} and {src.dtype}")
    copying.copy(dst, src, non_blocking)
    marked(dst, quantizer=traits_of(src.expand(dst.layout.shape)).quantizer)


def _check_float_source(dst: Tensor, src: Tensor) -> None:
    if src.layout.dtype is not dtypes.float32:
        raise RuntimeError("Quantized copy only works with kFloat as source Tensor")
    formats = (MemoryFormat.CONTIGUOUS, MemoryFormat.CHANNELS_LAST)
    if not any(is_contiguous(dst.layout, each) and is_contiguous(src.layout, each) for each in formats):
        raise RuntimeError("Quantized copy only works with contiguous and NHWC Tensors")
    if dst.layout.shape != src.layout.shape:
        raise RuntimeError("Quantized copy only works with Tensors with the same shape")
    check_same_device((dst, src))
