"""The arithmetic of views, on layouts alone, with PyTorch's strides and errors.

Each function returns a `Move`. Dimensions given to it are already in range: see `wrap_dim`.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from npusim._layout import Layout, Shape, contiguous_strides
from npusim._layout.strided import CACHED_LAYOUTS

Axis = tuple[int, int, int | None]
"""A dimension of a view: its size, its stride, and the base's dimension that it comes from, if any.

Indexing makes these at every call, and a named tuple is slower to make. Unpack one to read it.
"""


class Move(NamedTuple):
    """How a view lies in its base."""

    layout: Layout
    shift: int
    """Elements from the base's first to the view's."""
    origins: tuple[int | None, ...] | None
    """The base's dimension for each of the view's, or None if dimensions were merged or cut up."""


cached = lru_cache(CACHED_LAYOUTS)


def wrap_dim(dim: int, rank: int) -> int:
    """Count a negative dimension from the end. A scalar accepts 0 and -1."""
    rank = rank or 1
    if not -rank <= dim < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
        )
    return dim % rank


def axes_of(layout: Layout) -> list[Axis]:
    return list(zip(layout.shape, layout.strides, range(len(layout.shape)), strict=True))


def _axes_except(layout: Layout, dims: list[int]) -> list[Axis]:
    return [axis for dim, axis in enumerate(axes_of(layout)) if dim not in dims]


def from_axes(layout: Layout, axes: Iterable[Axis], shift: int = 0) -> Move:
    shape, strides, origins = tuple(zip(*axes, strict=True)) or ((), (), ())
    return Move(layout.restrided(shape, strides), shift, origins)


def infer_size(shape: Shape, numel: int) -> Shape:
    """Replace a -1 by the size that makes up `numel` elements."""
    if shape.count(-1) > 1:
        raise RuntimeError("only one dimension can be inferred")
    if min(shape, default=0) < -1:
        raise RuntimeError(f"invalid shape dimension {min(shape)}")
    known = abs(math.prod(shape))
    if -1 not in shape and known == numel:
        return shape
    if -1 in shape and known and numel % known == 0:
        return tuple(numel // known if size == -1 else size for size in shape)
    if -1 in shape and known == numel:
        raise RuntimeError(
            f"cannot reshape tensor of 0 elements into shape {list(shape)} "
            "because the unspecified dimension size -1 can be any value and is ambiguous"
        )
    raise RuntimeError(f"shape '{list(shape)}' is invalid for input of size {numel}")


@cached
def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """The same elements in the same order under another shape, or None if no strides give that."""
    shape = infer_size(shape, layout.numel)
    if not layout.numel or not layout.shape:
        return layout if shape == layout.shape else layout.restrided(shape, contiguous_strides(shape))
    strides = [0] * len(shape)
    dim = len(shape) - 1
    for length, stride in _even_runs(layout):
        covered = 1
        while dim >= 0 and (covered < length or shape[dim] == 1):
            strides[dim] = covered * stride
            covered *= shape[dim]
            dim -= 1
        if covered != length:
            return None
    return layout.restrided(shape, tuple(strides))


def _even_runs(layout: Layout) -> list[tuple[int, int]]:
    """Merge dimensions that step evenly into one another: (length, stride) pairs, innermost first."""
    runs = [(1, layout.strides[-1])]
    for size, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        length, step = runs[-1]
        if size == 1 or stride == length * step:
            runs[-1] = length * size, step
        else:
            runs.append((size, stride))
    return runs


@cached
def view(layout: Layout, shape: Shape) -> Move:
    result = reshaped(layout, shape)
    if result is None:
        raise RuntimeError(
            "view size is not compatible with input tensor's size and stride (at least one dimension spans "
            "across two contiguous subspaces). Use .reshape(...) instead."
        )
    return Move(result, 0, None)


@cached
def permute(layout: Layout, dims: Shape) -> Move:
    if len(set(dims)) != len(dims):
        raise RuntimeError("permute(): duplicate dims are not allowed.")
    axes = axes_of(layout)
    return from_axes(layout, [axes[dim] for dim in dims])


@cached
def transpose(layout: Layout, first: int, second: int) -> Move:
    axes = axes_of(layout)
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return from_axes(layout, axes)


@cached
def expand(layout: Layout, shape: Shape) -> Move:
    added = len(shape) - len(layout.shape)
    if added < 0:
        raise RuntimeError(
            f"expand(size={list(shape)}): the number of sizes provided ({len(shape)}) must be greater or "
            f"equal to the number of dimensions in the tensor ({len(layout.shape)})"
        )
    axes: list[Axis] = []
    own = axes_of(layout)
    for dim in reversed(range(len(shape))):
        if dim >= added:
            size, stride, origin = own[dim - added]
        else:
            size = 1
            stride = _stride_before(axes, 0, last=0)
            origin = None
        if shape[dim] == -1 and origin is None:
            raise RuntimeError(
                "The expanded size of the tensor (-1) isn't allowed in a leading, "
                f"non-existing dimension {dim}"
            )
        if shape[dim] not in (size, -1):
            if size != 1:
                raise RuntimeError(
                    f"The expanded size of the tensor ({shape[dim]}) must match the existing size ({size}) "
                    f"at non-singleton dimension {dim}.  Target sizes: {list(shape)}.  "
                    f"Tensor sizes: {list(layout.shape)}"
                )
            size = shape[dim]
            stride = 0
        axes.insert(0, (size, stride, origin))
    return from_axes(layout, axes)


def _stride_before(axes: list[Axis], dim: int, last: int = 1) -> int:
    """The stride of a new dimension placed before `dim`, or `last` if it comes after all the others."""
    if dim >= len(axes):
        return last
    size, stride, _ = axes[dim]
    return size * stride


@cached
def unsqueeze(layout: Layout, dim: int) -> Move:
    axes = axes_of(layout)
    axes.insert(dim, (1, _stride_before(axes, dim), None))
    return from_axes(layout, axes)


@cached
def squeeze(layout: Layout, dims: Shape) -> Move:
    dropped = [dim for dim, size in enumerate(layout.shape) if size == 1 and dim in dims]
    return from_axes(layout, _axes_except(layout, dropped))


# These two take no start or index, so that a loop over a tensor's slices needs only one entry in the cache.
@cached
def shortened(layout: Layout, dim: int, length: int, step: int) -> Move:
    axes = axes_of(layout)
    axes[dim] = length, layout.strides[dim] * step, dim
    return from_axes(layout, axes)


@cached
def without(layout: Layout, dim: int) -> Move:
    return from_axes(layout, _axes_except(layout, [dim]))


def narrow(layout: Layout, dim: int, start: int, length: int, step: int = 1) -> Move:
    result, _, origins = shortened(layout, dim, length, step)
    return Move(result, start * layout.strides[dim], origins)


def checked_index(layout: Layout, dim: int, index: int) -> int:
    size = layout.shape[dim]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")
    return index % size


def select(layout: Layout, dim: int, index: int) -> Move:
    result, _, origins = without(layout, dim)
    return Move(result, checked_index(layout, dim, index) * layout.strides[dim], origins)


@cached
def unfold(layout: Layout, dim: int, size: int, step: int) -> Move:
    axes = axes_of(layout)
    length, stride, _ = axes[dim] if axes else (1, 1, None)
    if not 0 <= size <= length:
        raise RuntimeError(f"maximum size for tensor at dimension {dim} is {length} but size is {size}")
    if step <= 0:
        raise RuntimeError(f"step is {step} but must be > 0")
    if axes:
        axes[dim] = (length - size) // step + 1, stride * step, None
    return from_axes(layout, [*axes, (size, stride, None)])._replace(origins=None)


@cached
def diagonal(layout: Layout, offset: int, first: int, second: int) -> Move:
    if first == second:
        raise RuntimeError(f"diagonal dimensions cannot be identical {first}, {second}")
    row = max(-offset, 0)
    column = max(offset, 0)
    down = layout.strides[first]
    across = layout.strides[second]
    length = max(min(layout.shape[first] - row, layout.shape[second] - column), 0)
    rest = _axes_except(layout, [first, second])
    shift = row * down + column * across if length else 0
    return from_axes(layout, [*rest, (length, down + across, None)], shift)


def as_strided(layout: Layout, shape: Shape, strides: Shape, shift: int) -> Move:
    return Move(layout.restrided(shape, strides), shift, None)
