"""Functions that make tensors. Without `device=`, a tensor is in pageable host memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, TypedDict, Unpack

import numpy as np

from npurt import HOST, current_runtime
from npusim import _kernels as kernels
from npusim._layout import Layout, MemoryFormat, contiguous, dtypes, in_format, like, strided
from npusim._native import dlpack, interop, quantized
from npusim._native import names as naming
from npusim._native.arguments import NUMBER_DTYPES, Number, Sizes, check_tensor, dtype_or, integers, number
from npusim._native.operators import allocate, compute, without_memory
from npusim._native.tensor import Tensor
from npusim._native.traits import marked, traits_of
from npusim._simulation.devices import META, DeviceLike, resolve
from npusim._tensors import copying
from npusim._tensors.storage import Array

STRIDED = "npusim.strided"
"""`torch.strided`, the one value of `layout=`."""


class Placement(TypedDict, total=False):
    """The keywords that every factory takes."""

    device: DeviceLike | None
    pin_memory: bool
    names: naming.Pattern | None
    requires_grad: bool
    layout: str | None


def _new(
    geometry: Layout,
    device: DeviceLike | None = None,
    pin_memory: bool = False,
    names: naming.Pattern | None = None,
    requires_grad: bool = False,
    layout: str | None = None,
) -> Tensor:
    runtime = current_runtime()
    if layout not in (None, STRIDED):
        raise runtime.refuse(f"layout={layout!r}; the only one is npusim.strided")
    if requires_grad:
        raise runtime.refuse("requires_grad on an npusim.Tensor; for autograd, use PyTorch")
    if geometry.dtype.is_quantized:
        raise RuntimeError(
            f"a tensor of {geometry.dtype} needs a scale and zero point: use quantize_per_tensor"
        )
    result = allocate(
        Tensor, geometry, HOST if device is None else resolve(device, runtime), runtime, pin_memory
    )
    return result if names is None else marked(result, names=naming.checked(names, len(geometry.shape)))


def empty(
    *sizes: Sizes, dtype: dtypes.dtype | None = None, device: DeviceLike | None = None, **options: Any
) -> Tensor:
    """A tensor that holds whatever its memory last held. `options` are `memory_format` and a `Placement`."""
    size = options.pop("size", None)
    memory_format = options.pop("memory_format", None)
    if (not sizes) is (size is None):
        raise TypeError("expected one size, such as (2, 3), or () for a scalar")
    for name in options:
        if name not in Placement.__optional_keys__:
            raise TypeError(f"empty() got an unexpected keyword argument {name!r}")
    shape = integers(*sizes) if size is None else integers(size)
    dtype = dtype_or(dtype, dtypes.float32)
    layout = contiguous(shape, dtype) if memory_format is None else in_format(shape, dtype, memory_format)
    return _new(layout, device, **options)


def empty_strided(
    size: Sizes, stride: Sizes, *, dtype: dtypes.dtype | None = None, **placement: Unpack[Placement]
) -> Tensor:
    return _new(strided(integers(size), integers(stride), dtype_or(dtype, dtypes.float32)), **placement)


def empty_like(
    input: Tensor,
    *,
    dtype: dtypes.dtype | None = None,
    device: DeviceLike | None = None,
    pin_memory: bool = False,
    memory_format: MemoryFormat = MemoryFormat.PRESERVE,
    requires_grad: bool = False,
    layout: str | None = None,
) -> Tensor:
    check_tensor(input, "empty_like")
    geometry = like(input.layout, dtype_or(dtype, input.layout.dtype), memory_format)
    traits = traits_of(input)
    device = input.device if device is None else device
    if traits.quantizer is not None and geometry.dtype is input.layout.dtype:
        return marked(_new_quantized(geometry, device, pin_memory), quantizer=traits.quantizer)
    return _new(geometry, device, pin_memory, traits.names, requires_grad, layout)


def empty_with_format(
    size: Sizes, *, dtype: dtypes.dtype | None = None, device: DeviceLike = "npu", acl_format: int = 2
) -> Tensor:
    """An uninitialised device tensor in a storage format."""
    runtime = current_runtime()
    index = max(resolve(device, runtime), HOST)
    dtype = dtype_or(dtype, dtypes.float32)
    return copying.empty_with_format(runtime, integers(size), dtype, index, acl_format, Tensor)


def _cleared(result: Tensor) -> Tensor:
    # New pageable memory is zero already, and its pages cost nothing until they are written.
    return result if result.is_cpu and not (result.is_pinned() or result.is_quantized) else result.zero_()


def zeros(*sizes: Sizes, **options: Any) -> Tensor:
    return _cleared(empty(*sizes, **options))


def ones(*sizes: Sizes, **options: Any) -> Tensor:
    return empty(*sizes, **options).fill_(1)


def full(
    size: Sizes, fill_value: Number, *, dtype: dtypes.dtype | None = None, **placement: Unpack[Placement]
) -> Tensor:
    value = number(fill_value.item() if isinstance(fill_value, Tensor) else fill_value, "full")
    return empty(size, dtype=dtype_or(dtype, NUMBER_DTYPES[type(value)]), **placement).fill_(value)


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    return _cleared(empty_like(input, **options))


def ones_like(input: Tensor, **options: Any) -> Tensor:
    return empty_like(input, **options).fill_(1)


def full_like(input: Tensor, fill_value: Number, **options: Any) -> Tensor:
    return empty_like(input, **options).fill_(fill_value)


def arange(
    start: float | None = None,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: dtypes.dtype | None = None,
    **placement: Unpack[Placement],
) -> Tensor:
    """`arange(end)` or `arange(start, end, step)`."""
    start, end = (0, start) if end is None else (start or 0, end)
    bounds: list[Any] = [number(each, "arange") for each in (start, end, step)]
    whole = all(isinstance(each, int) for each in bounds)
    dtype = dtype_or(dtype, dtypes.int64 if whole else dtypes.float32)
    if dtype.kind not in ("signed", "unsigned", "float"):
        raise NotImplementedError(f"arange is not implemented for '{dtype.scalar_type}'")
    first, last, stride = bounds
    if not stride:
        raise RuntimeError("step must be nonzero")
    if not all(map(math.isfinite, bounds)):
        raise RuntimeError(f"unsupported range: {first} -> {last}")
    if (last - first) * stride < 0:
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")
    if dtype is dtypes.int64 and not whole:
        # For this dtype alone, PyTorch truncates the bounds before it counts.
        first = int(first)
        last = int(last)
        stride = int(stride)
        whole = True
        if not stride:
            raise ValueError("step must be nonzero")
    length = -((first - last) // stride) if whole else math.ceil((last - first) / stride)
    kind = float if dtype.is_floating_point else int
    steps = partial(_steps, kind(first), kind(stride), length)
    return compute("arange", steps, (), _new(contiguous((length,), dtype), **placement))


def _steps(first: float, stride: float, length: int) -> Array:
    return first + stride * np.arange(length)


def tensor(
    data: Any, *, dtype: dtypes.dtype | None = None, device: DeviceLike | None = None, **placement: Any
) -> Tensor:
    """A copy of a number, of nested sequences of numbers, of an array or of a tensor."""
    if hasattr(data, "__dlpack__") and not isinstance(data, Tensor):
        data = interop.foreign(Tensor, data)
    if isinstance(data, Tensor):
        source = data
        layout = like(data.layout, dtype_or(dtype, data.layout.dtype))
    else:
        found: set[dtypes.dtype] = set()
        elements = _elements(data, found)
        dtype = dtype_or(dtype, reduce(dtypes.promote_types, found) if found else dtypes.float32)
        source = interop.wrap(Tensor, _carrier(elements, dtype), dtype)
        layout = source.layout.row_major()
    device = source.device if device is None else device
    return _new(layout, device, **placement).copy_(source)


def _elements(data: Any, found: set[dtypes.dtype]) -> Any:
    """Turn data into nested sequences of Python numbers, and add the dtypes that it suggests to `found`."""
    if isinstance(data, Tensor | np.ndarray | np.generic):
        found.add(data.dtype if isinstance(data, Tensor) else dtypes.from_numpy(data.dtype))
        return data.tolist()
    if isinstance(data, int | float | complex):
        value = number(data, "tensor")
        found.add(NUMBER_DTYPES[type(value)])
        return value
    if isinstance(data, str | bytes):
        raise TypeError(f"tensor(): invalid data type '{type(data).__name__}'")
    if not isinstance(data, Sequence):
        raise RuntimeError(f"Could not infer dtype of {type(data).__name__}")
    kinds = set(map(type, data))
    if kinds.issubset(NUMBER_DTYPES):
        found.update(NUMBER_DTYPES[kind] for kind in kinds)
        return data
    return [_elements(item, found) for item in data]


def _carrier(elements: Any, dtype: dtypes.dtype) -> Array:
    if dtype.kind not in ("signed", "unsigned"):
        return kernels.from_values(np.array(elements, complex if dtype.is_complex else float), dtype)
    try:
        return np.array(elements, dtype.carrier)
    except OverflowError:
        # This is rare, so convert one element at a time. That wraps small negative numbers and refuses the rest.
        checked = np.vectorize(partial(kernels.from_scalar, to=dtype), [dtype.carrier])
        return np.asarray(checked(np.array(elements, object)))


def as_tensor(data: Any, dtype: dtypes.dtype | None = None, device: DeviceLike | None = None) -> Tensor:
    """`tensor`, but sharing the memory of a tensor or array that needs no conversion."""
    if isinstance(data, np.ndarray):
        data = from_numpy(data)
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return tensor(data, dtype=dtype, device=device)


def scalar_tensor(
    s: Number,
    *,
    dtype: dtypes.dtype | None = None,
    device: DeviceLike | None = None,
    pin_memory: bool = False,
) -> Tensor:
    """A 0-dim tensor. It reaches a device through pinned memory, so unlike `tensor` it never blocks."""
    runtime = current_runtime()
    dtype = dtype_or(dtype, dtypes.float32)
    index = HOST if device is None else resolve(device, runtime)
    if index in (HOST, META) or pin_memory:
        return full((), s, dtype=dtype, device=device, pin_memory=pin_memory)
    return copying.upload_scalar(runtime, number(s, "scalar_tensor"), dtype, index, Tensor)


def from_numpy(ndarray: Array) -> Tensor:
    """A tensor that shares an array's memory. If that is pinned, the tensor is too, but does not own it."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"expected np.ndarray (got {type(ndarray).__name__})")
    return interop.wrap(Tensor, ndarray)


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares the host memory of any object with `__dlpack__`."""
    if isinstance(ext_tensor, Tensor):
        return ext_tensor.detach()
    if not hasattr(ext_tensor, "__dlpack__"):
        raise TypeError(f"expected an object with __dlpack__ (got {type(ext_tensor).__name__})")
    return interop.wrap(Tensor, *dlpack.imported(ext_tensor))


def _efficientzerotensor(
    *sizes: Sizes, dtype: dtypes.dtype | None = None, device: DeviceLike | None = None
) -> Tensor:
    """Zeros that take no memory and cannot be written. Copying from them is a fill, not a transfer."""
    runtime = current_runtime()
    layout = contiguous(integers(*sizes), dtype_or(dtype, dtypes.float32))
    index = HOST if device is None else resolve(device, runtime)
    if index == META:
        return _new(layout, device)
    return marked(without_memory(Tensor, layout, index, runtime), zero=True)


def _new_quantized(layout: Layout, device: DeviceLike | None, pin_memory: bool = False) -> Tensor:
    runtime = current_runtime()
    return allocate(Tensor, layout, HOST if device is None else resolve(device, runtime), runtime, pin_memory)


def _empty_affine_quantized(
    *sizes: Sizes,
    scale: float = 1.0,
    zero_point: int = 0,
    dtype: dtypes.dtype,
    device: DeviceLike | None = None,
    memory_format: MemoryFormat = MemoryFormat.CONTIGUOUS,
) -> Tensor:
    layout = in_format(integers(*sizes), dtype_or(dtype, dtypes.float32), memory_format)
    quantizer = quantized.make_quantizer(layout, scale, zero_point)
    return marked(_new_quantized(layout, device), quantizer=quantizer)


def _empty_per_channel_affine_quantized(
    *sizes: Sizes,
    scales: Tensor,
    zero_points: Tensor,
    axis: int,
    dtype: dtypes.dtype,
    device: DeviceLike | None = None,
    memory_format: MemoryFormat = MemoryFormat.CONTIGUOUS,
) -> Tensor:
    layout = in_format(integers(*sizes), dtype_or(dtype, dtypes.float32), memory_format)
    quantizer = quantized.make_quantizer(layout, scales, zero_points, axis)
    return marked(_new_quantized(layout, device), quantizer=quantizer)
