"""Which device operators turn a strided view into a contiguous tensor.

A device whose operators know nothing of strides has to recognise the view as something done to the tensor
that its storage was made for. The cases and their order are torch_npu's. To them is added the lowering of
`as_strided` to a slice, a reshape and a transpose, which is right only for a dense permutation: shape (2, 2)
with strides (4, 1) has a unit stride and fits its storage, yet needs a gather.
"""

import enum
import itertools
from functools import lru_cache

from npusim._layout.strided import CACHED_LAYOUTS, Layout, Shape


class Lowering(enum.Enum):
    """The values are the names in the trace."""

    RESHAPE = "reshape"
    BROADCAST = "broadcast: BroadcastTo"
    PERMUTE = "permute: Transpose"
    SLICE = "slice: Slice"
    SELECT = "select: StridedSlice"
    INDEXING = "indexing: StridedSlice"
    DENSE = "as_strided: Slice, Reshape, Transpose"
    GATHER = "gather: AsStrided"


@lru_cache(CACHED_LAYOUTS)
def lower(view: Layout, offset: int, base: Layout | None) -> Lowering:
    """Classify a view of a storage that was made for `base`, or for an unknown layout."""
    if view.contiguous:
        return Lowering.RESHAPE
    if base is None or base.itemsize != view.itemsize or not base.dense or not base.numel:
        return Lowering.DENSE if view.dense else Lowering.GATHER
    strides = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
    if 0 in strides:
        return Lowering.BROADCAST if _is_broadcast(view, base) else Lowering.GATHER
    if view.dense:
        return Lowering.PERMUTE if view.numel == base.numel else Lowering.DENSE
    if any(outer < inner for outer, inner in itertools.pairwise(strides)):
        return Lowering.GATHER
    if is_box(view, offset, base):
        return Lowering.SLICE
    if _is_select(view, offset, base):
        return Lowering.SELECT
    return Lowering.INDEXING if _is_stepped(view, offset, base) else Lowering.GATHER


def _corner(offset: int, base: Layout) -> Shape:
    """The index in a dense layout of the element at `offset`."""
    return tuple(
        offset // stride % size if size > 1 else 0
        for size, stride in zip(base.shape, base.strides, strict=True)
    )


def is_box(view: Layout, offset: int, base: Layout) -> bool:
    """Whether the view is `base[a:b, c:d, ...]`."""
    return view.strides == base.strides and all(
        start + size <= whole
        for start, size, whole in zip(_corner(offset, base), view.shape, base.shape, strict=True)
    )


def _is_broadcast(view: Layout, base: Layout) -> bool:
    added = len(view.shape) - len(base.shape)
    if added < 0:
        return False
    shape = (1,) * added + base.shape
    strides = (0,) * added + base.byte_strides
    return view.byte_strides == strides and all(
        whole in (1, size) for whole, size in zip(shape, view.shape, strict=True)
    )


def _is_select(view: Layout, offset: int, base: Layout) -> bool:
    def without(axis: int, values: Shape) -> Shape:
        return values[:axis] + values[axis + 1 :]

    corner = _corner(offset, base)
    return any(
        (view.shape, view.strides) == (without(axis, base.shape), without(axis, base.strides))
        and not any(without(axis, corner))
        for axis in range(len(base.shape))
    )


def _is_stepped(view: Layout, offset: int, base: Layout) -> bool:
    """Whether the view takes every nth index of some axes, the last not among them, and the others whole."""
    if len(view.shape) != len(base.shape) or view.strides[-1] != base.strides[-1]:
        return False
    axes = zip(_corner(offset, base), view.shape, view.strides, base.shape, base.strides, strict=True)
    for start, size, stride, whole, base_stride in axes:
        if stride == base_stride:
            if size != whole:
                return False
        elif not base_stride or stride % base_stride or start + (size - 1) * (stride // base_stride) >= whole:
            return False
    return True
