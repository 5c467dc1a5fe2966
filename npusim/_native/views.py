"""Functions that return views. Each is also the Tensor method of the same name."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from npusim._layout import Layout, MemoryFormat, dtypes, strided
from npusim._native import geometry
from npusim._native.arguments import Sizes, integers, spread
from npusim._native.geometry import Move, wrap_dim
from npusim._native.traits import Dim, dim_of, marked, traits_of
from npusim._tensors import copying

if TYPE_CHECKING:
    from npusim._native.tensor import Tensor


def moved(input: Tensor, move: Callable[..., Move], *args: Any) -> Tensor:
    """The view that `move(layout, *args)` describes."""
    layout, shift, _ = move(input.layout, *args)
    storage = input.storage
    if storage.private:
        storage = copying.storage_for_view(input, layout.shape)
    result = type(input)(storage, layout, input.offset + shift)
    if input.traits is None:
        return result
    return marked(result, **vars(input.traits.of_view(input.layout, lambda base: move(base, *args))))


def alias(input: Tensor) -> Tensor:
    """Another object for the same view."""
    return _recast(input, input.layout, input.offset)


def _recast(input: Tensor, layout: Layout, offset: int) -> Tensor:
    if input.storage.private and layout.itemsize != input.layout.itemsize:
        raise input.storage.runtime.refuse(
            f"a view of another item size in format {input.storage.format.name}"
        )
    result = type(input)(input.storage, layout, offset)
    return result if input.traits is None else marked(result, **vars(input.traits))


def _dim_of_array(input: Tensor, dim: Dim, function: str, error: type[Exception] = RuntimeError) -> int:
    if not input.layout.shape:
        raise error(f"{function}() cannot be applied to a 0-dim tensor.")
    return dim_of(input, dim)


def view(input: Tensor, *shape: Sizes | dtypes.dtype, dtype: dtypes.dtype | None = None) -> Tensor:
    if len(shape) == 1 and isinstance(shape[0], dtypes.dtype):
        dtype = shape[0]
    return moved(input, geometry.view, integers(*shape)) if dtype is None else _as_dtype(input, dtype)


def reshape(input: Tensor, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
    wanted = integers(*sizes) if shape is None else integers(shape)
    if geometry.reshaped(input.layout, wanted) is None:
        input = input.clone(memory_format=MemoryFormat.CONTIGUOUS)
    return moved(input, geometry.view, wanted)


def flatten(input: Tensor, start_dim: Dim = 0, end_dim: Dim = -1) -> Tensor:
    shape = input.layout.shape
    start = dim_of(input, start_dim)
    end = dim_of(input, end_dim)
    if start > end:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    if shape and start == end:
        return input
    return reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


def unflatten(input: Tensor, dim: Dim, sizes: Sequence[int]) -> Tensor:
    shape = input.layout.shape
    dim = _dim_of_array(input, dim, "unflatten")
    if not len(sizes):
        raise RuntimeError("unflatten: sizes must be non-empty")
    return view(input, (*shape[:dim], *geometry.infer_size(integers(sizes), shape[dim]), *shape[dim + 1 :]))


def ravel(input: Tensor) -> Tensor:
    return view(input.contiguous(), -1)


def permute(input: Tensor, *order: Sizes, dims: Sizes | None = None) -> Tensor:
    given = integers(*order) if dims is None else integers(dims)
    rank = len(input.layout.shape)
    if len(given) != rank:
        raise RuntimeError(f"permute(): got {len(given)} dimensions for a tensor that has {rank}")
    return moved(input, geometry.permute, tuple([wrap_dim(dim, rank) for dim in given]))


def transpose(input: Tensor, dim0: Dim, dim1: Dim) -> Tensor:
    return moved(input, geometry.transpose, dim_of(input, dim0), dim_of(input, dim1))


def t(input: Tensor) -> Tensor:
    if len(input.layout.shape) > 2:
        raise RuntimeError(
            f"t() expects a tensor with <= 2 dimensions, but self is {len(input.layout.shape)}D"
        )
    return transpose(input, 0, -1)


def movedim(input: Tensor, source: Sizes, destination: Sizes) -> Tensor:
    sources, targets = ([dim_of(input, dim) for dim in integers(dims)] for dims in (source, destination))
    if not len(sources) == len(targets) == len(set(sources)) == len(set(targets)):
        raise RuntimeError(f"movedim: {source} and {destination} must be as many distinct dimensions")
    placed = dict(zip(targets, sources, strict=True))
    dims = range(len(input.layout.shape))
    others = (dim for dim in dims if dim not in sources)
    return permute(input, [placed[dim] if dim in placed else next(others) for dim in dims])


def expand(input: Tensor, *sizes: Sizes) -> Tensor:
    return moved(input, geometry.expand, integers(*sizes))


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    return moved(input, geometry.unsqueeze, wrap_dim(operator.index(dim), len(input.layout.shape) + 1))


def distinct_dims(input: Tensor, dims: Sequence[Dim]) -> tuple[int, ...]:
    result = tuple([dim_of(input, dim) for dim in dims])
    if len(set(result)) != len(result):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {list(dims)}")
    return result


def squeeze(input: Tensor, *dims: Dim | Sequence[Dim], dim: Dim | Sequence[Dim] | None = None) -> Tensor:
    given = dims if dim is None else (dim,)
    chosen = distinct_dims(input, spread(given)) if given else tuple(range(len(input.layout.shape)))
    return moved(input, geometry.squeeze, chosen)


def narrow(input: Tensor, dim: Dim, start: int, length: int) -> Tensor:
    start, length = integers(start, length)
    if length < 0:
        raise RuntimeError("narrow(): length must be non-negative.")
    dim = _dim_of_array(input, dim, "narrow")
    size = input.layout.shape[dim]
    if not -size <= start <= size:
        raise IndexError(
            f"start out of range (expected to be in range of [{-size}, {size}], but got {start})"
        )
    if start < 0:
        start += size
    if start + length > size:
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds dimension size ({size}).")
    return moved(input, geometry.narrow, dim, start, length)


def select(input: Tensor, dim: Dim, index: int) -> Tensor:
    return moved(
        input, geometry.select, _dim_of_array(input, dim, "select", IndexError), operator.index(index)
    )


def unbind(input: Tensor, dim: Dim = 0) -> tuple[Tensor, ...]:
    dim = _dim_of_array(input, dim, "unbind", IndexError)
    return tuple([moved(input, geometry.select, dim, index) for index in range(input.layout.shape[dim])])


def split(tensor: Tensor, split_size_or_sections: Sizes, dim: Dim = 0) -> tuple[Tensor, ...]:
    dim = _dim_of_array(tensor, dim, "split")
    size = tensor.layout.shape[dim]
    lengths = integers(split_size_or_sections)
    if not isinstance(split_size_or_sections, tuple | list):
        (step,) = lengths
        if step < 0 or (size and not step):
            raise RuntimeError(f"split expects split_size to be positive, but got split_size={step}")
        lengths = tuple([min(step, size - start) for start in range(0, size, step or 1)]) or (0,)
    if sum(lengths) != size or min(lengths, default=0) < 0:
        raise RuntimeError(
            f"split expects non-negative sizes that sum exactly to {size} (input tensor's size at dimension "
            f"{dim}), but got split_sizes={list(lengths)}"
        )
    pieces = zip(accumulate(lengths, initial=0), lengths, strict=False)
    return tuple([moved(tensor, geometry.narrow, dim, start, length) for start, length in pieces])


def chunk(input: Tensor, chunks: int, dim: Dim = 0) -> tuple[Tensor, ...]:
    if operator.index(chunks) <= 0:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    size = input.layout.shape[_dim_of_array(input, dim, "chunk")]
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    return moved(input, geometry.unfold, dim_of(input, dimension), *integers(size, step))


def diagonal(input: Tensor, offset: int = 0, dim1: Dim = 0, dim2: Dim = 1) -> Tensor:
    return moved(input, geometry.diagonal, operator.index(offset), dim_of(input, dim1), dim_of(input, dim2))


def as_strided(input: Tensor, size: Sizes, stride: Sizes, storage_offset: int | None = None) -> Tensor:
    """Any view of the tensor's storage. One that would reach outside the storage is refused."""
    shape = integers(size)
    strides = integers(stride)
    offset = input.offset if storage_offset is None else operator.index(storage_offset)
    input.layout.restrided(shape, strides).check_bounds(offset, input.storage.logical_nbytes)
    return moved(input, geometry.as_strided, shape, strides, offset - input.offset)


def as_strided_(input: Tensor, size: Sizes, stride: Sizes, storage_offset: int | None = None) -> Tensor:
    copying.storage_for_view(input, integers(size), in_place=True)  # Raises if the view would need a copy.
    result = as_strided(input, size, stride, storage_offset)
    input.rebind(result.storage, result.layout, result.offset)
    return input


def _as_dtype(input: Tensor, dtype: dtypes.dtype) -> Tensor:
    old = input.layout
    shape = old.shape
    strides = old.strides
    offset = input.offset
    problem = f"to view {old.dtype.scalar_type} as {dtype.scalar_type}"
    if old.conj or old.neg or dtype.is_quantized or old.dtype.is_quantized:
        raise RuntimeError(f"it is not supported {problem} for quantized, conjugate or negative views")
    if dtype.itemsize != old.itemsize:
        if not shape or strides[-1] != 1:
            raise RuntimeError(f"the last dimension must have stride 1 {problem} (different element sizes)")
        in_bytes = [count * old.itemsize for count in (offset, shape[-1], *strides[:-1])]
        if any(count % dtype.itemsize for count in in_bytes):
            raise RuntimeError(
                f"the last size, the other strides and the storage offset must be divisible by "
                f"{dtype.itemsize // old.itemsize} {problem} (different element sizes)"
            )
        offset, length, *outer = (count // dtype.itemsize for count in in_bytes)
        shape = (*shape[:-1], length)
        strides = (*outer, 1)
    return _recast(input, strided(shape, strides, dtype), offset)


def _parts(input: Tensor, function: str, neg: bool) -> Tensor:
    """The real and imaginary parts as they are stored, along a new last dimension."""
    old = input.layout
    if not old.dtype.is_complex:
        raise RuntimeError(f"{function} is only supported for complex tensors")
    strides = (*(2 * stride for stride in old.strides), 1)
    result = _recast(input, strided((*old.shape, 2), strides, old.dtype.to_real(), neg=neg), 2 * input.offset)
    names = traits_of(input).names
    return result if names is None else marked(result, names=(*names, None))


def view_as_real(input: Tensor) -> Tensor:
    if input.layout.conj:
        raise RuntimeError("view_as_real doesn't work on unresolved conjugated tensors: call resolve_conj()")
    return _parts(input, "view_as_real", input.layout.neg)


def view_as_complex(input: Tensor) -> Tensor:
    old = input.layout
    if old.dtype not in (dtypes.float16, dtypes.float32, dtypes.float64):
        raise RuntimeError(
            f"view_as_complex needs a half, float or double tensor, not {old.dtype.scalar_type}"
        )
    if not old.shape or (old.shape[-1], old.strides[-1]) != (2, 1):
        raise RuntimeError("view_as_complex needs a last dimension of size 2 and stride 1")
    pairs = select(input, -1, 0)
    stepped = [stride for size, stride in zip(old.shape[:-1], old.strides, strict=False) if size != 1]
    if any(count % 2 for count in (input.offset, *stepped)):
        raise RuntimeError("view_as_complex needs its other strides and its storage offset divisible by 2")
    strides = tuple(stride // 2 for stride in pairs.layout.strides)
    layout = strided(pairs.layout.shape, strides, old.dtype.to_complex(), neg=old.neg)
    return _recast(pairs, layout, input.offset // 2)


def real(input: Tensor) -> Tensor:
    return select(_parts(input, "real", input.layout.neg), -1, 0) if input.layout.dtype.is_complex else input


def imag(input: Tensor) -> Tensor:
    return select(_parts(input, "imag", input.layout.neg != input.layout.conj), -1, 1)


def conj(input: Tensor) -> Tensor:
    """The complex conjugate, as a view that conjugates whatever is read or written through it."""
    old = input.layout
    if not old.dtype.is_complex:
        return input
    return _recast(input, strided(old.shape, old.strides, old.dtype, not old.conj, old.neg), input.offset)


def _neg_view(input: Tensor) -> Tensor:
    """The negation, as a view that negates whatever is read or written through it."""
    old = input.layout
    return _recast(input, strided(old.shape, old.strides, old.dtype, old.conj, not old.neg), input.offset)
